package ctrlruntime

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache/informertest"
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
		if kept := len(w.Manager.(*adapter).runnables.caches.addedCaches()); kept != 1 {
			t.Errorf("%d caches are kept, want the last", kept)
		}
		w.finish()
	})
}

func TestAForbiddenNamespaceFailsOnlyTheReadsThatTouchIt(t *testing.T) {
	inWorld(t, manager.Options{Cache: cache.Options{DefaultNamespaces: map[string]cache.Config{"shop": {}, "yard": {}}}}, func(t *testing.T, w *world) {
		w.watch("web", w.GetCache(), &corev1.Secret{})
		w.start()
		w.expect()
		w.api.refuse("yard/secrets", http.StatusForbidden)
		close(w.win)
		time.Sleep(10 * time.Second)
		for namespace, fails := range map[string]bool{"shop": false, "yard": true, "": true} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			if err := w.GetClient().List(ctx, &corev1.SecretList{}, client.InNamespace(namespace)); (err != nil) != fails || ctx.Err() != nil {
				t.Errorf("a list of namespace %q gave %v", namespace, err)
			}
			cancel()
		}
		w.finish()
	})
}

func TestAnInformerWithAnIndexCountsAsHeldIfTheProgramAsksForIt(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.api.refuse("configmaps", http.StatusForbidden)
		_, err := w.GetCache().GetInformer(t.Context(), &corev1.ConfigMap{})
		w.must(errors.Join(err, w.GetFieldIndexer().IndexField(t.Context(), &corev1.ConfigMap{}, "none", func(client.Object) []string { return nil })))
		w.must(w.Add(w.loop("collector")))
		close(w.win)
		w.start()
		time.Sleep(time.Minute)
		w.expect()
		w.finish()
	})
}

func TestALoopOfTheOperatorWaitsForALargeInformerThatTheProgramHolds(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		_, err := w.GetCache().GetInformer(t.Context(), &corev1.ConfigMap{})
		w.must(err)
		w.watch("web", w.GetCache(), &corev1.Secret{})
		w.Operator().Lead("collector", w.loop("collector"))
		w.start()
		w.expect()
		w.api.change(func() { w.api.listTime["configmaps"] = 3 * time.Second })
		close(w.win)
		time.Sleep(2900 * time.Millisecond)
		w.expectNow()
		w.expect("collector up")
		w.finish()
	})
}

// A silentMapper is the discovery of a cluster that never answers.
type silentMapper struct {
	meta.RESTMapper
	answers <-chan struct{}
}

func (m silentMapper) RESTMapping(kind schema.GroupKind, versions ...string) (*meta.RESTMapping, error) {
	<-m.answers
	return m.RESTMapper.RESTMapping(kind, versions...)
}

func TestAClusterThatNeverAnswersIsNamedAndLeftBehind(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		other, answers := newAPIServer(), make(chan struct{})
		other.create("secrets", "remote")
		cfg := other.config()
		cfg.Host = "http://127.0.0.9"
		// With a namespace, discovery is asked outside the cache's lock, on which the fake clock would stop.
		c, err := cache.New(cfg, cache.Options{Mapper: silentMapper{other, answers}, DefaultNamespaces: map[string]cache.Config{"shop": {}}})
		w.must(errors.Join(err, w.Add(c), w.Add(w.loop("leader"))))
		w.watch("remote", c, &corev1.Secret{})
		w.logger = funcr.New(func(_, line string) {
			if strings.Contains(line, "127.0.0.9") {
				w.note("named")
			}
		}, funcr.Options{})
		close(w.win)
		w.start()
		time.Sleep(patience)
		w.expect("named", "leader up")
		close(answers)
		w.expect("reconciled remote")
		w.finish()
	})
}

func TestAReplicaThatCouldNotProveItsCacheIsUnready(t *testing.T) {
	other := newAPIServer()
	opts := manager.Options{NewCache: func(_ *rest.Config, opts cache.Options) (cache.Cache, error) {
		other.changed, opts.HTTPClient = make(chan struct{}), &http.Client{Transport: other}
		c, err := cache.New(other.config(), opts)
		return &opaqueCache{c, c, c}, err
	}}
	inWorld(t, opts, func(t *testing.T, w *world) {
		_, err := w.GetCache().GetInformer(t.Context(), &corev1.Secret{})
		w.must(err)
		w.start()
		time.Sleep(10 * time.Second)
		if unready := w.Operator().Status().Unready; unready == nil || !strings.Contains(unready.Error(), "Tap") {
			t.Errorf("got %v, want the cause and the fix", unready)
		}
		w.finish()
	})
}

func TestAFakeCacheWhoseStartReturnsIsNoFailure(t *testing.T) {
	opts := manager.Options{NewCache: func(*rest.Config, cache.Options) (cache.Cache, error) { return &informertest.FakeInformers{}, nil }}
	inWorld(t, opts, func(_ *testing.T, w *world) {
		w.must(w.Add(w.loop("leader")))
		close(w.win)
		w.start()
		w.expect("leader up")
		w.finish()
	})
}

// A notingCache notes that it is asked to sync.
type notingCache struct {
	informertest.FakeInformers
	w *world
}

func (c *notingCache) WaitForCacheSync(context.Context) bool { c.w.note("synced"); return true }

func TestACacheThatIsAddedLateIsAskedToSync(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		w.start()
		w.expect()
		w.must(w.Add(secondCluster{w.loop("cluster"), &notingCache{w: w}}))
		time.Sleep(time.Second)
		w.mu.Lock()
		slices.Sort(w.events)
		w.mu.Unlock()
		w.expect("cluster up", "synced")
		w.finish()
	})
}
