package ctrlruntime

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr/funcr"
	corev1 "k8s.io/api/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/cluster"
	"sigs.k8s.io/controller-runtime/pkg/config"
	ctrlcontroller "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

// watch adds a controller that notes the name of each object that it reconciles.
func (w *world) watch(name string, c cache.Cache, kind client.Object, predicates ...predicate.Predicate) {
	controller, err := ctrlcontroller.New(name, w, ctrlcontroller.Options{
		SkipNameValidation: new(true),
		Reconciler: reconcile.Func(func(_ context.Context, req reconcile.Request) (reconcile.Result, error) {
			w.note("reconciled " + req.Name)
			return reconcile.Result{}, nil
		}),
	})
	w.must(err)
	w.must(controller.Watch(source.Kind(c, kind, &handler.EnqueueRequestForObject{}, predicates...)))
}

func (w *world) notePredicate() predicate.Predicate {
	return predicate.NewPredicateFuncs(func(obj client.Object) bool {
		w.note("filtered " + obj.GetName())
		return true
	})
}

func (w *world) expectReady() {
	w.t.Helper()
	if status := w.Operator().Status(); status.Unready != nil {
		w.t.Errorf("the replica is %s and unready: %v", status.Phase, status.Unready)
	}
}

// cacheMakers has each way for a program to get a cache that the manager runs.
var cacheMakers = map[string]func(*world) cache.Cache{
	"the manager's cache": func(w *world) cache.Cache { return w.GetCache() },
	"a second cache": func(w *world) cache.Cache {
		c, err := cache.New(w.GetConfig(), cache.Options{Mapper: w.api, DefaultNamespaces: map[string]cache.Config{"shop": {}}})
		w.must(err)
		w.must(w.Add(c))
		return c
	},
	"a second cluster": func(w *world) cache.Cache {
		c, err := cluster.New(w.api.config(), func(o *cluster.Options) { o.MapperProvider = w.api.mapper })
		w.must(err)
		// This informer exists before the adapter has seen the cache.
		w.must(c.GetFieldIndexer().IndexField(w.t.Context(), &corev1.Secret{}, "none", func(client.Object) []string { return nil }))
		w.must(w.Add(c))
		return c.GetCache()
	},
}

func withEachCache(t *testing.T, story func(*testing.T, *world, cache.Cache)) {
	for name, newCache := range cacheMakers {
		t.Run(name, func(t *testing.T) {
			inWorld(t, manager.Options{}, func(t *testing.T, w *world) { story(t, w, newCache(w)) })
		})
	}
}

func TestAStandbyFillsInformersButNoQueueAndStartsAtOnce(t *testing.T) {
	withEachCache(t, func(t *testing.T, w *world, c cache.Cache) {
		w.api.create("configmaps", "old")
		w.watch("web", c, &corev1.ConfigMap{}, w.notePredicate())
		w.start()
		if w.expect(); w.api.count(w.api.watches, "configmaps") != 1 {
			t.Error("the standby does not watch its controller's kind")
		}
		close(w.win)
		time.Sleep(10 * time.Millisecond)
		w.expectNow("filtered old", "reconciled old")
		w.finish()
	})
}

// noteNewObjects notes each object that a controller is told is not in the initial list.
func (w *world) noteNewObjects() predicate.Predicate {
	return predicate.Funcs{CreateFunc: func(e event.CreateEvent) bool {
		if !e.IsInInitialList {
			w.note("new " + e.Object.GetName())
		}
		return false
	}}
}

func TestAChangeDuringTheCatchUpIsReconciledFirst(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		const existing = 50
		for n := range existing {
			w.api.create("configmaps", strconv.Itoa(n))
		}
		reconciled := make(chan string, existing+1)
		controller, err := ctrlcontroller.New("web", w, ctrlcontroller.Options{
			SkipNameValidation: new(true), UsePriorityQueue: new(true),
			Reconciler: reconcile.Func(func(_ context.Context, req reconcile.Request) (reconcile.Result, error) {
				reconciled <- req.Name
				time.Sleep(time.Millisecond)
				return reconcile.Result{}, nil
			}),
		})
		w.must(err)
		w.must(controller.Watch(source.Kind[client.Object](w.GetCache(), &corev1.ConfigMap{}, &handler.EnqueueRequestForObject{})))
		w.watch("observer", w.GetCache(), &corev1.ConfigMap{}, w.noteNewObjects())
		w.start()
		w.expect()

		w.api.refuse("configmaps", noAnswer)
		close(w.win)
		synctest.Wait()
		w.api.create("configmaps", "changed")
		w.api.refuse("configmaps", 0)
		if first := <-reconciled; first != "changed" {
			t.Errorf("it began with %q, want the object that has changed", first)
		}
		w.expect("new changed")

		// To a controller that is added much later, that change is as old as the rest.
		time.Sleep(time.Minute)
		w.watch("late", w.GetCache(), &corev1.ConfigMap{}, w.noteNewObjects())
		w.expect()
		w.finish()
	})
}

func TestEnableWarmupKeepsItsMeaning(t *testing.T) {
	for _, c := range []struct {
		enable          bool
		watches         int
		standby, leader []string
	}{
		{true, 1, []string{"filtered old"}, []string{"reconciled old"}},
		{false, 0, nil, []string{"filtered old", "reconciled old"}},
	} {
		inWorld(t, manager.Options{Controller: config.Controller{EnableWarmup: &c.enable}}, func(t *testing.T, w *world) {
			w.api.create("configmaps", "old")
			w.watch("web", w.GetCache(), &corev1.ConfigMap{}, w.notePredicate())
			w.start()
			if w.expect(c.standby...); w.api.count(w.api.watches, "configmaps") != c.watches {
				t.Errorf("with EnableWarmup %v, the standby should have %d watches", c.enable, c.watches)
			}
			close(w.win)
			w.expect(c.leader...)
			w.finish()
		})
	}
}

func TestAWarmedUpControllerWaitsForTheProofOfItsKind(t *testing.T) {
	inWorld(t, manager.Options{Controller: config.Controller{EnableWarmup: new(true)}}, func(_ *testing.T, w *world) {
		w.api.create("configmaps", "old")
		w.watch("web", w.GetCache(), &corev1.ConfigMap{})
		w.start()
		w.expect()
		w.api.refuse("configmaps", http.StatusForbidden)
		close(w.win)
		time.Sleep(10 * time.Second)
		w.expect()
		w.api.refuse("configmaps", 0)
		time.Sleep(time.Minute)
		w.expect("reconciled old")
		w.finish()
	})
}

func TestAControllerThatIsAddedLateIsWarmedToo(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.start()
		w.expect()
		w.watch("web", w.GetCache(), &corev1.ConfigMap{})
		time.Sleep(lateWatchDelay)
		if w.expect(); w.api.count(w.api.watches, "configmaps") != 1 {
			t.Error("the standby does not watch its controller's kind")
		}
		w.finish()
	})
}

func TestTroubleWithOneKindHoldsUpOnlyItsController(t *testing.T) {
	for name, setTrouble := range map[string]func(*apiServer, bool){
		"missing":   func(s *apiServer, on bool) { s.setMapped("ConfigMap", !on) },
		"deleted":   refuseWith(http.StatusNotFound),
		"forbidden": refuseWith(http.StatusForbidden),
		"silent":    refuseWith(noAnswer),
		"failing":   refuseWith(http.StatusInternalServerError),
	} {
		t.Run(name, func(t *testing.T) {
			withEachCache(t, func(t *testing.T, w *world, c cache.Cache) {
				setTrouble(w.api, true)
				w.api.create("configmaps", "troubled")
				w.api.create("secrets", "healthy")
				w.watch("first", c, &corev1.ConfigMap{})
				w.watch("second", c, &corev1.Secret{})
				close(w.win)
				w.start()
				time.Sleep(10 * time.Second)
				w.expect("reconciled healthy")
				w.expectReady()
				if !w.GetCache().WaitForCacheSync(t.Context()) {
					t.Error("WaitForCacheSync failed")
				}

				time.Sleep(10 * time.Minute) // far beyond CacheSyncTimeout
				w.expectReady()
				setTrouble(w.api, false)
				time.Sleep(time.Minute)
				w.expect("reconciled troubled")
				w.finish()
			})
		})
	}
}

func refuseWith(status int) func(*apiServer, bool) {
	return func(s *apiServer, on bool) { s.refuse("configmaps", map[bool]int{true: status}[on]) }
}

func TestTheProgramCanInstallItsOwnDefinition(t *testing.T) {
	for name, add := range map[string]func(*world, manager.RunnableFunc){
		"leader init":       func(w *world, install manager.RunnableFunc) { w.Operator().Init("install", install) },
		"a leader runnable": func(w *world, install manager.RunnableFunc) { w.must(w.Add(install)) },
		"another runnable":  func(w *world, install manager.RunnableFunc) { w.must(w.Add(everywhere{install})) },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
				w.api.setMapped("ConfigMap", false)
				w.api.create("configmaps", "first")
				w.watch("web", w.GetCache(), &corev1.ConfigMap{})
				add(w, func(context.Context) error {
					time.Sleep(100 * time.Millisecond)
					w.api.setMapped("ConfigMap", true)
					return nil
				})
				close(w.win)
				w.start()
				w.expect("reconciled first")
				w.finish()
			})
		})
	}
}

func TestAKindThatIsBehindCannotBeRead(t *testing.T) {
	for _, status := range []int{http.StatusForbidden, http.StatusNotFound} {
		t.Run(http.StatusText(status), func(t *testing.T) { testAKindThatIsBehindCannotBeRead(t, status) })
	}
}

func testAKindThatIsBehindCannotBeRead(t *testing.T, status int) {
	withEachCache(t, func(t *testing.T, w *world, c cache.Cache) {
		w.watch("first", c, &corev1.ConfigMap{})
		w.watch("second", c, &corev1.Secret{})
		w.start()
		w.expect()
		w.api.refuse("configmaps", status)
		w.api.create("configmaps", "missed")
		w.api.create("secrets", "healthy")
		close(w.win)
		time.Sleep(10 * time.Second)
		w.expect("reconciled healthy")

		readers := []client.Reader{c}
		if c == w.GetCache() {
			readers = append(readers, w.GetClient(), w.Unguarded().GetClient())
		}
		for _, reader := range readers {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			getErr := reader.Get(ctx, client.ObjectKey{Namespace: "shop", Name: "missed"}, &corev1.ConfigMap{})
			for _, err := range []error{client.IgnoreNotFound(getErr), reader.List(ctx, &corev1.ConfigMapList{})} {
				if err == nil {
					t.Errorf("%T gave a stale answer", reader)
				} else if c == w.GetCache() && !strings.Contains(err.Error(), "the test says "+http.StatusText(status)) {
					t.Errorf("got %v, want the server's reason", err)
				}
			}
			cancel()
		}

		w.api.refuse("configmaps", 0)
		time.Sleep(time.Minute)
		w.expect("reconciled missed")
		w.must(c.Get(t.Context(), client.ObjectKey{Namespace: "shop", Name: "missed"}, &corev1.ConfigMap{}))
		w.finish()
	})
}

func TestASecondClusterThatIsDownDoesNotHoldUpTheLeader(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		other := newAPIServer()
		c, err := cluster.New(other.config(), func(o *cluster.Options) { o.MapperProvider = other.mapper })
		w.must(err)
		w.must(w.Add(c))
		w.watch("remote", c.GetCache(), &corev1.Secret{})
		w.must(w.Add(w.loop("leader")))
		other.create("secrets", "remote")
		w.start()
		w.expect()

		other.refuse("secrets", http.StatusServiceUnavailable)
		close(w.win)
		time.Sleep(slowProof)
		w.expect("leader up")
		other.refuse("secrets", 0)
		time.Sleep(time.Minute)
		w.expect("reconciled remote")
		w.finish()
	})
}

func TestASecondClusterThatIsDownAtTheStartDoesNotHoldUpTheReplica(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		other := newAPIServer()
		other.create("secrets", "remote")
		other.refuse("secrets", noConnection)
		c, err := cluster.New(other.config(), func(o *cluster.Options) { o.MapperProvider = other.mapper })
		w.must(err)
		w.must(w.Add(c))
		w.watch("remote", c.GetCache(), &corev1.Secret{})
		w.must(w.Add(w.loop("leader")))
		close(w.win)
		w.start()
		time.Sleep(10 * time.Second)
		w.expect("leader up")
		other.refuse("secrets", 0)
		time.Sleep(time.Minute)
		w.expect("reconciled remote")
		w.finish()
	})
}

// The handler cannot go on until the leader's controller reads its channel.
func TestABlockedHandlerHoldsNothingUp(t *testing.T) {
	withEachCache(t, func(t *testing.T, w *world, c cache.Cache) {
		changes := make(chan event.GenericEvent)
		informer, err := c.GetInformer(t.Context(), &corev1.ConfigMap{})
		w.must(err)
		_, err = informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{AddFunc: func(obj any) { changes <- event.GenericEvent{Object: obj.(client.Object)} }})
		w.must(err)
		w.must(builder.ControllerManagedBy(w).Named("web").WithOptions(ctrlcontroller.Options{SkipNameValidation: new(true)}).
			WatchesRawSource(source.Channel(changes, &handler.EnqueueRequestForObject{})).
			Complete(reconcile.Func(func(_ context.Context, req reconcile.Request) (reconcile.Result, error) {
				w.note("reconciled " + req.Name)
				return reconcile.Result{}, nil
			})))
		w.api.create("configmaps", "new")
		w.start()
		w.expect()
		close(w.win)
		time.Sleep(10 * time.Millisecond)
		w.expectNow("reconciled new")
		w.finish()
	})
}

func TestAStoppedControllerLeavesNoHandler(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		w.watch("web", w.GetCache(), &corev1.ConfigMap{}, w.notePredicate())
		w.Operator().Background("after", func(ctx context.Context) error {
			<-ctx.Done()
			w.api.create("configmaps", "late")
			time.Sleep(time.Second)
			return nil
		})
		close(w.win)
		w.start()
		w.expect()
		w.finish()
		w.expect("release")
	})
}

type wrappedController struct{ ctrlcontroller.Controller }

func TestTheCheckOfUpstreamPassesEveryTime(t *testing.T) {
	logger := funcr.New(func(_, warning string) { t.Error(warning) }, funcr.Options{})
	for range 100 {
		if err := checkUpstream(logger); err != nil {
			t.Fatal(err)
		}
	}
}

// This is the test that fails when controller-runtime moves a field.
func TestControllerRuntimesLayoutIsRecognised(t *testing.T) {
	api := newAPIServer()
	namespaces := map[string]cache.Config{"shop": {}, "yard": {}}
	for want, opts := range map[int]cache.Options{
		1: {},
		3: {DefaultNamespaces: namespaces},
		4: {ByObject: map[client.Object]cache.ByObject{&corev1.ConfigMap{}: {}, &corev1.Secret{}: {Namespaces: namespaces}}},
	} {
		opts.Mapper = api
		c, err := cache.New(api.config(), opts)
		if err != nil {
			t.Fatal(err)
		}
		if got := len(findInformerMaps(&slowCache{Cache: c})); got != want {
			t.Errorf("found %d informer maps, want %d", got, want)
		}
	}

	c, err := cache.New(api.config(), cache.Options{Mapper: api})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := c.GetInformer(t.Context(), &corev1.Secret{}); err != nil || len(maps.Collect(findInformerMaps(c)[0].informers)) != 1 {
		t.Errorf("the cache's informer was not found (%v)", err)
	}

	controller, err := ctrlcontroller.NewUnmanaged("web", ctrlcontroller.Options{SkipNameValidation: new(true), Reconciler: reconcile.Func(nil)})
	if err != nil {
		t.Fatal(err)
	}
	secret, configMap := &corev1.Secret{}, &corev1.ConfigMap{}
	for _, s := range []source.Source{
		source.Kind(c, secret, &handler.TypedEnqueueRequestForObject[*corev1.Secret]{}),
		source.Kind[client.Object](c, configMap, &handler.EnqueueRequestForObject{}),
		source.Func(nil),
	} {
		if err := controller.Watch(s); err != nil {
			t.Fatal(err)
		}
	}
	fields, ok := findController(wrappedController{controller})
	if !ok {
		t.Fatal("the controller was not found")
	}
	kinds, waitsForOthers := fields.sources()
	if waitsForOthers || !slices.EqualFunc(kinds, []client.Object{secret, configMap}, func(k kindFields, want client.Object) bool { return k.object == want && *k.cache == c }) {
		t.Errorf("got the sources %+v, and others: %v", kinds, waitsForOthers)
	}
}
