package ctrlruntime

import (
	"context"
	"net/http"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
)

func TestNoRunnableSeesAnEmptyInformerThatTheProgramHolds(t *testing.T) {
	withEachCache(t, func(t *testing.T, w *world, c cache.Cache) {
		w.api.refuse("configmaps", http.StatusForbidden)
		w.api.create("secrets", "healthy")
		_, err := c.GetInformer(t.Context(), &corev1.ConfigMap{})
		w.must(err)
		w.watch("web", c, &corev1.Secret{})
		w.must(w.Add(w.loop("collector")))
		close(w.win)
		w.start()
		time.Sleep(10 * time.Second)
		w.expect("reconciled healthy")
		w.expectReady()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if c.WaitForCacheSync(ctx) || w.elected() {
			t.Error("the program was told to go ahead")
		}
		w.api.refuse("configmaps", 0)
		time.Sleep(time.Minute)
		w.expect("collector up")
		w.finish()
	})
}

func TestAnIndexOnAKindInTroubleHoldsUpNoRunnable(t *testing.T) {
	for name, refusal := range map[string]int{"forbidden": http.StatusForbidden, "unreachable": noConnection} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
				w.api.refuse("configmaps", refusal)
				w.must(w.GetFieldIndexer().IndexField(t.Context(), &corev1.ConfigMap{}, "none", func(client.Object) []string { return nil }))
				w.watch("web", w.GetCache(), &corev1.Secret{})
				w.must(w.Add(w.loop("leader")))
				close(w.win)
				w.start()
				time.Sleep(10 * time.Second)
				w.expect("leader up")
				w.finish()
			})
		})
	}
}

// A gatedCache starts only once its channel is closed.
type gatedCache struct {
	cache.Cache
	gate <-chan struct{}
}

func (c gatedCache) Start(ctx context.Context) error {
	select {
	case <-c.gate:
		return c.Cache.Start(ctx)
	case <-ctx.Done():
		return nil
	}
}

func TestACacheThatWaitsForTheElectionDoesNotBlockIt(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		c, err := cache.New(w.GetConfig(), cache.Options{Mapper: w.api})
		w.must(err)
		w.must(w.Add(gatedCache{c, w.Elected()}))
		w.api.create("secrets", "first")
		w.watch("web", c, &corev1.Secret{})
		close(w.win)
		w.start()
		time.Sleep(10 * time.Second)
		w.expect("reconciled first")
		w.finish()
	})
}

// An opaqueCache does not embed a whole cache, so the adapter cannot see into it.
type opaqueCache struct {
	client.Reader
	informersWithoutStart
	inner cache.Cache
}

type informersWithoutStart interface {
	client.FieldIndexer
	GetInformer(context.Context, client.Object, ...cache.InformerGetOption) (cache.Informer, error)
	GetInformerForKind(context.Context, schema.GroupVersionKind, ...cache.InformerGetOption) (cache.Informer, error)
	RemoveInformer(context.Context, client.Object) error
	WaitForCacheSync(context.Context) bool
}

func (c *opaqueCache) Start(ctx context.Context) error { return c.inner.Start(ctx) }

func TestACacheOfTheProgramsOwnTypeIsNotWrappedOrWarmedBlindly(t *testing.T) {
	opts := manager.Options{NewCache: func(cfg *rest.Config, opts cache.Options) (cache.Cache, error) {
		c, err := cache.New(cfg, cache.Options{Mapper: opts.Mapper})
		return &opaqueCache{c, c, c}, err
	}}
	inWorld(t, opts, func(t *testing.T, w *world) {
		if _, ok := w.GetCache().(*opaqueCache); !ok {
			t.Errorf("GetCache returned a %T", w.GetCache())
		}
		w.api.create("secrets", "first")
		w.watch("web", w.GetCache(), &corev1.Secret{})
		w.start()
		if w.expect(); w.api.count(w.api.watches, "secrets") != 0 {
			t.Error("the standby has an informer that cannot be caught up")
		}
		close(w.win)
		w.expect("reconciled first")
		w.finish()
	})
}

// A member is a cache that stops when its cluster leaves.
type member struct {
	cache.Cache
	stay time.Duration
}

func (m member) Start(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, m.stay)
	defer cancel()
	return m.Cache.Start(ctx)
}

func TestCachesThatHaveStoppedAreForgotten(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.start()
		for range 10 {
			w.expect()
			c, err := cache.New(w.GetConfig(), cache.Options{Mapper: w.api})
			w.must(err)
			w.must(w.Add(member{c, time.Millisecond}))
		}
		if kept := len(w.Manager.(*adapter).runnables.caches.list()); kept != 2 {
			t.Errorf("%d caches are kept, want the manager's and the last", kept)
		}
		w.finish()
	})
}
