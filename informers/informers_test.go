package informers_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	kubeinformers "k8s.io/client-go/informers"
	corev1informers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
)

func TestMain(m *testing.M) {
	// One of them paces errors from the real time, which is years ahead of synctest's.
	utilruntime.ErrorHandlers = nil
	goleak.VerifyTestMain(m)
}

func allowed() cache.SharedIndexInformer {
	return corev1informers.NewConfigMapInformer(fake.NewClientset(), "", 0, nil)
}

func forbidden() cache.SharedIndexInformer {
	client := fake.NewClientset()
	client.PrependReactor("list", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, nil, apierrors.NewForbidden(corev1.Resource("secrets"), "", errors.New("no role"))
	})
	return corev1informers.NewSecretInformer(client, "", 0, nil)
}

// during runs r for a second, calls look, and returns the result of stopping r.
func during(t *testing.T, r *lifecycle.Runner, look func(lifecycle.Status)) error {
	result := make(chan error)
	go func() { result <- r.Run(klog.NewContext(context.WithoutCancel(t.Context()), klog.Logger{})) }()
	time.Sleep(time.Second)
	look(r.Status())
	r.Stop("the test is over")
	return <-result
}

// neverElected keeps a runner on standby.
type neverElected struct{}

func (neverElected) Close(context.Context) error { return nil }
func (neverElected) Campaign(ctx context.Context) (lifecycle.Term, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestWhoWaitsForWhichCache(t *testing.T) {
	standby := lifecycle.Options{Elector: neverElected{}}
	for name, tc := range map[string]struct {
		cache    func(...cache.SharedIndexInformer) lifecycle.Cache
		informer func() cache.SharedIndexInformer
		opts     lifecycle.Options
		phase    string
		synced   bool
		unready  string
	}{
		"required, but not tapped":  {informers.Required, allowed, standby, "starting", true, "informers.Tap"},
		"required, on a leader":     {informers.Required, allowed, lifecycle.Options{}, "leading", true, ""},
		"required, forbidden":       {informers.Required, forbidden, lifecycle.Options{}, "starting", false, "secrets is forbidden"},
		"optional, on a standby":    {informers.Optional, allowed, standby, "standby", true, ""},
		"optional, forbidden":       {informers.Optional, forbidden, lifecycle.Options{}, "leading", false, ""},
		"leader-only, on a standby": {informers.LeaderOnly, allowed, standby, "standby", false, ""},
		"leader-only, on a leader":  {informers.LeaderOnly, allowed, lifecycle.Options{}, "leading", true, ""},
		"leader-only, forbidden":    {informers.LeaderOnly, forbidden, lifecycle.Options{}, "catching-up", false, ""},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r, informer := lifecycle.New(tc.opts), tc.informer()
				r.Cache("objects", tc.cache(informer))
				err := during(t, r, func(status lifecycle.Status) {
					if status.Phase != tc.phase || informer.HasSynced() != tc.synced {
						t.Errorf("the phase is %s and synced is %v, want %s and %v", status.Phase, informer.HasSynced(), tc.phase, tc.synced)
					}
					if !says(status.Unready, tc.unready) {
						t.Errorf("it is unready with %v, want %q", status.Unready, tc.unready)
					}
				})
				if err != nil {
					t.Error(err)
				}
			})
		})
	}
}

// says takes an empty text to mean no error.
func says(err error, text string) bool {
	return (err == nil) == (text == "") && (err == nil || strings.Contains(err.Error(), text))
}

func TestEachInformerHasAName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := lifecycle.New(lifecycle.Options{})
		r.Cache("all", informers.Optional(allowed(), forbidden(), allowed()))
		var names []string
		err := during(t, r, func(status lifecycle.Status) {
			for _, g := range status.Goroutines {
				names = append(names, g.Name)
			}
		})
		if want := []string{"all", "all/ConfigMap", "all/ConfigMap#2", "all/Secret"}; err != nil || !slices.Equal(names, want) {
			t.Errorf("got %q and %v, want %q", names, err, want)
		}
	})
}

func TestMistakesFailTheRun(t *testing.T) {
	for name, tc := range map[string]struct {
		register func(*testing.T, *lifecycle.Runner)
		want     string
	}{
		"nil": {func(_ *testing.T, r *lifecycle.Runner) { r.Cache("a", informers.LeaderOnly(nil)) }, "a: an informer is nil"},
		"in two caches": {func(_ *testing.T, r *lifecycle.Runner) {
			informer := allowed()
			r.Cache("a", informers.Required(informer))
			r.Cache("b", informers.Required(informer))
		}, "hand it to one cache only"},
		"started already": {func(t *testing.T, r *lifecycle.Runner) {
			informer := allowed()
			go informer.RunWithContext(t.Context())
			synctest.Wait()
			r.Cache("a", informers.Required(informer))
		}, "do not start its factory"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := lifecycle.New(lifecycle.Options{})
				tc.register(t, r)
				if err := during(t, r, func(lifecycle.Status) {}); !says(err, tc.want) {
					t.Errorf("got %v, want %q", err, tc.want)
				}
			})
		})
	}
}

func TestTrackedHandlersAreWaitedForInEveryKindOfCache(t *testing.T) {
	for name, newCache := range map[string]func(kubeinformers.SharedInformerFactory, cache.SharedIndexInformer) lifecycle.Cache{
		"a factory": func(f kubeinformers.SharedInformerFactory, _ cache.SharedIndexInformer) lifecycle.Cache {
			return informers.Factory(f)
		},
		"the wrapper": func(_ kubeinformers.SharedInformerFactory, wrapper cache.SharedIndexInformer) lifecycle.Cache {
			return informers.Required(wrapper)
		},
		"the bare informer": func(f kubeinformers.SharedInformerFactory, _ cache.SharedIndexInformer) lifecycle.Cache {
			return informers.Required(f.Core().V1().ConfigMaps().Informer())
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client := fake.NewClientset()
				for n := range 30 {
					_ = client.Tracker().Add(configMap(fmt.Sprint(n), n+1))
				}
				factory := kubeinformers.NewSharedInformerFactory(client, 0)
				wrapper := informers.TrackHandlers(factory.Core().V1().ConfigMaps().Informer())
				var handled, atInit atomic.Int32
				_, _ = wrapper.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: func(any) { time.Sleep(20 * time.Millisecond); handled.Add(1) }})

				r := lifecycle.New(lifecycle.Options{})
				r.Cache("objects", newCache(factory, wrapper))
				r.Init("count", func(context.Context) error { atInit.Store(handled.Load()); return nil })
				if err := during(t, r, func(lifecycle.Status) {}); err != nil || atInit.Load() != 30 {
					t.Errorf("leader init began with %d of 30 objects handled, and the run ended with %v", atInit.Load(), err)
				}
			})
		})
	}
}

// A queue that had been filled on the standby would give the leader every key that has gone.
func TestObjectsThatComeAndGoLeaveNothingOnAStandby(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFickleServer(1)
		s.calm = true
		client := kubernetes.NewForConfigOrDie(informers.Tap(&rest.Config{Host: "http://127.0.0.1", QPS: -1, Transport: s}))
		factory := kubeinformers.NewSharedInformerFactory(client, 0)
		informer, elector := factory.Core().V1().ConfigMaps().Informer(), &handElector{wins: make(chan *handTerm, 1)}
		var handled []string
		r := lifecycle.New(lifecycle.Options{Elector: elector})
		r.Cache("objects", informers.Factory(factory))
		r.Lead("control", control(informer, func(_ context.Context, name cache.ObjectName) error {
			handled = append(handled, name.Name)
			return nil
		}))

		err := during(t, r, func(lifecycle.Status) {
			for n := range 1500 {
				s.apply(watch.Added, fmt.Sprint("passing-", n))
				s.apply(watch.Deleted, fmt.Sprint("passing-", n))
			}
			s.apply(watch.Added, "staying")
			time.Sleep(10 * time.Second)
			elector.wins <- &handTerm{}
			time.Sleep(time.Second)
		})
		if err != nil || !slices.Equal(handled, []string{"staying"}) {
			t.Errorf("the leader found %d keys in its queue, and ended with %v; want only the one that exists", len(handled), err)
		}
	})
}
