package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/lifecycle"
)

func rejoining(_ *rest.Config, o *stepdown.Options) { o.Lifecycle.Rejoin = true }

// setUpWithIndex is an ordinary SetupWithManager. Its controller watches ConfigMaps,
// finds them through an index, and also reads Secrets.
func (w *world) setUpWithIndex(mgr manager.Manager) error {
	byName := func(obj client.Object) []string { return []string{obj.GetName()} }
	if err := mgr.GetFieldIndexer().IndexField(context.Background(), &corev1.ConfigMap{}, "name", byName); err != nil {
		return err
	}
	return w.setUpController(mgr)
}

// setUpController is setUpWithIndex for a group that uses the index of another.
func (w *world) setUpController(mgr manager.Manager) error {
	return builder.ControllerManagedBy(mgr).Named("grouped").For(&corev1.ConfigMap{}).Complete(
		reconcile.Func(func(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
			var found corev1.ConfigMapList
			err := errors.Join(w.GetClient().List(ctx, &found, client.MatchingFields{"name": req.Name}), w.GetClient().List(ctx, &corev1.SecretList{}))
			w.note(fmt.Sprint("found ", len(found.Items), " ", req.Name))
			return reconcile.Result{}, err
		}))
}

func (w *world) expectInformers(want int) {
	w.t.Helper()
	time.Sleep(time.Second)
	if got := w.Manager.(*adapter).runnables.caches.own.informers(); len(got) != want {
		w.t.Errorf("the informers are %v, want %d", got, want)
	}
}

func (w *world) stopGroup(name string) { w.must(w.Operator().StopGroup(w.t.Context(), name)) }

func TestAGroupsControllersRunInEachTermOnWarmInformers(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.api.create("configmaps", "old")
		w.must(w.Group("g", nil, w.setUpWithIndex))
		w.start()
		w.expectInformers(1)
		w.expectReady()
		var goroutines []int
		for range 20 {
			w.win <- struct{}{}
			w.expect("found 1 old")
			w.must(w.Operator().Resign("asked"))
			w.expect("release")
			goroutines = append(goroutines, runtime.NumGoroutine())
		}
		if watches := w.api.count(w.api.watches, "configmaps"); watches > 2 { // a silent watch is reopened once in that time
			t.Errorf("there were %d watches, so the informer did not stay warm", watches)
		}
		if goroutines[19] > goroutines[0]+5 {
			t.Errorf("the goroutines after each term: %v", goroutines)
		}
		w.finish()
	}, rejoining)
}

func TestRejoinRefusesALeaderRunnableOutsideAGroup(t *testing.T) {
	inWorld(t, manager.Options{Controller: config.Controller{SkipNameValidation: new(true)}}, func(t *testing.T, w *world) {
		err := builder.ControllerManagedBy(w).Named("lonely").For(&corev1.ConfigMap{}).Complete(reconcile.Func(nil))
		if !errors.Is(err, lifecycle.ErrUsage) || !strings.Contains(err.Error(), "lonely") || !strings.Contains(err.Error(), "Group") {
			t.Errorf("got %v, want the controller's name and the fix", err)
		}
		w.must(w.Add(everywhere{w.loop("everywhere")}))
		w.start()
		w.expect("everywhere up")
		w.finish()
	}, rejoining)
}

func seriesOf(t *testing.T, controller string) (count int) {
	families, err := metrics.Registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	for _, family := range families {
		for _, series := range family.GetMetric() {
			for _, label := range series.GetLabel() {
				if label.GetName() == "controller" && label.GetValue() == controller {
					count++
				}
			}
		}
	}
	return count
}

func TestAStoppedGroupLeavesOnlyWhatOthersUse(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.api.create("configmaps", "old")
		w.start()
		close(w.win)
		for range 2 {
			w.must(w.Group("a", nil, w.setUpWithIndex))
			w.expect("found 1 old")
			w.must(w.Group("b", nil, w.setUpController))
			w.expect("found 1 old")
			w.stopGroup("a")
			if w.expectInformers(2); seriesOf(t, "grouped") == 0 {
				t.Error("the other group's series have gone")
			}
			w.stopGroup("b")
			if w.expectInformers(0); seriesOf(t, "grouped") > 0 {
				t.Error("the controller's series are still there")
			}
		}

		w.must(w.Group("a", nil, w.setUpWithIndex))
		w.expect("found 1 old")
		w.must(w.GetClient().List(t.Context(), &corev1.SecretList{}))
		w.stopGroup("a")
		w.expectInformers(1)
		w.finish()
	})
}

func TestAStoppedGroupsHandlersAreRemoved(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		_, err := w.GetCache().GetInformer(t.Context(), &corev1.Secret{})
		w.must(err)
		w.must(w.Group("g", nil, func(mgr manager.Manager) error {
			informer, err := mgr.GetCache().GetInformer(t.Context(), &corev1.Secret{})
			if err == nil {
				_, err = informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{AddFunc: func(any) { w.note("handled") }})
			}
			return err
		}))
		w.start()
		w.api.create("secrets", "first")
		w.expect("handled")
		w.stopGroup("g")
		w.api.create("secrets", "second")
		w.expect()
		w.finish()
	})
}

// A muxServer is a webhook server that does not listen.
type muxServer struct{ webhook.Server }

func (muxServer) Start(ctx context.Context) error { <-ctx.Done(); return nil }

func TestAGroupsWebhooksAnswerWhileItRuns(t *testing.T) {
	server := muxServer{webhook.NewServer(webhook.Options{})}
	inWorld(t, manager.Options{WebhookServer: server}, func(t *testing.T, w *world) {
		setups := 0
		setup := func(mgr manager.Manager) error {
			setups++
			status := http.StatusOK + setups
			for _, path := range []string{"/validate", "/convert"} {
				mgr.GetWebhookServer().Register(path, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }))
			}
			return mgr.AddReadyzCheck("own", func(*http.Request) error { return errors.New("unwell") })
		}
		expect := func(status int, check string) {
			t.Helper()
			time.Sleep(time.Second)
			answer := httptest.NewRecorder()
			server.WebhookMux().ServeHTTP(answer, httptest.NewRequest(http.MethodPost, "/validate", nil))
			if got := fmt.Sprint(w.Manager.(*adapter).ready.run(nameGroupChecks, nil)); answer.Code != status || got != check {
				t.Errorf("got %d and the check %q, want %d and %q", answer.Code, got, status, check)
			}
		}
		w.must(w.Group("g", nil, setup))
		w.start()
		w.win <- struct{}{}
		expect(http.StatusOK+1, "g/own: unwell")
		w.must(w.Operator().Resign("asked"))
		expect(http.StatusOK+2, "g/own: unwell")
		w.stopGroup("g")
		expect(http.StatusServiceUnavailable, "<nil>")
		w.must(w.Group("h", nil, setup))
		expect(http.StatusOK+3, "h/own: unwell")
		w.finish()
	}, rejoining)
}

func TestAGroupsRunnablesWaitForTheInformersThatItHolds(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.api.refuse("secrets", http.StatusForbidden)
		w.start()
		close(w.win)
		w.must(w.Group("g", nil, func(mgr manager.Manager) error {
			_, err := mgr.GetCache().GetInformer(t.Context(), &corev1.Secret{})
			return errors.Join(err, mgr.Add(w.loop("holder")))
		}))
		w.must(w.Group("h", nil, func(mgr manager.Manager) error { return mgr.Add(w.loop("other")) }))
		time.Sleep(time.Minute)
		w.expect("other up")
		w.api.refuse("secrets", 0)
		time.Sleep(time.Minute)
		w.expect("holder up")
		w.finish()
	})
}

// watching is the setup of a group with one controller.
func (w *world) watching(kind client.Object) func(manager.Manager) error {
	return func(mgr manager.Manager) error {
		return builder.ControllerManagedBy(mgr).For(kind).Complete(reconcile.Func(func(_ context.Context, req reconcile.Request) (reconcile.Result, error) {
			w.note("reconciled " + req.Name)
			return reconcile.Result{}, nil
		}))
	}
}

func always(ctx context.Context, report func(error)) error {
	report(nil)
	<-ctx.Done()
	return nil
}

func TestAGroupThatStartsMakesNobodyProveAnythingAgain(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.watch("web", w.GetCache(), &corev1.Secret{})
		w.start()
		w.expect()
		close(w.win)
		w.expect()
		lists := w.api.count(w.api.lists, "secrets")

		w.api.change(func() { w.api.listTime["secrets"] = time.Minute })
		for n := range 20 {
			w.must(w.Group(fmt.Sprint("group-", n), always, w.watching([]client.Object{&corev1.ConfigMap{}, &corev1.Secret{}}[n%2])))
			time.Sleep(500 * time.Millisecond)
			began := time.Now()
			if w.must(w.GetClient().List(t.Context(), &corev1.SecretList{})); time.Since(began) > 0 {
				t.Fatalf("a read waited for %v", time.Since(began))
			}
		}
		if secrets, configMaps := w.api.count(w.api.lists, "secrets")-lists, w.api.count(w.api.lists, "configmaps"); secrets != 0 || configMaps > 2 {
			t.Errorf("the groups caused %d lists of Secrets and %d of ConfigMaps, want none, and one with its proof", secrets, configMaps)
		}
		w.finish()
	})
}

func TestASlowGroupHoldsUpNeitherReadinessNorTheTerm(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.api.listTime["configmaps"] = 40 * time.Second
		w.api.create("configmaps", "slow")
		w.api.create("secrets", "quick")
		w.must(w.Group("slow", always, w.watching(&corev1.ConfigMap{})))
		w.must(w.Group("required", nil, func(mgr manager.Manager) error {
			time.Sleep(100 * time.Millisecond) // so that the other's informer exists
			return w.watching(&corev1.Secret{})(mgr)
		}))
		close(w.win)
		w.start()
		time.Sleep(500 * time.Millisecond)
		w.expectNow("reconciled quick")
		w.expectReady()
		if began := time.Now(); !w.GetCache().WaitForCacheSync(t.Context()) || time.Since(began) > 0 {
			t.Errorf("WaitForCacheSync took %v", time.Since(began))
		}
		time.Sleep(5 * time.Minute)
		w.expect("reconciled slow")
		w.finish()
	})
}

func TestASetupThatKeepsFailingListsOnce(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		var attempts atomic.Int32
		w.must(w.Group("g", always, func(mgr manager.Manager) error {
			attempts.Add(1)
			w.must(w.setUpWithIndex(mgr))
			return errors.New("out of cheese")
		}))
		w.start()
		time.Sleep(time.Minute)
		if lists := w.api.count(w.api.lists, "configmaps"); lists != 1 || attempts.Load() < 5 {
			t.Errorf("%d attempts made %d lists, want one", attempts.Load(), lists)
		}
		w.finish()
	})
}

func TestTheCostOfAGroupDoesNotDependOnTheOthers(t *testing.T) {
	type cost struct{ goroutines, lines, lists int }
	of := func(groups int) (c cost) {
		inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
			var lines atomic.Int32
			w.logger = funcr.New(func(string, string) { lines.Add(1) }, funcr.Options{})
			for n := range groups {
				w.must(w.Group(fmt.Sprint("group-", n), always, w.watching(&corev1.Secret{})))
			}
			before := runtime.NumGoroutine()
			close(w.win)
			w.start()
			time.Sleep(10 * time.Second)
			c = cost{runtime.NumGoroutine() - before, int(lines.Load()), w.api.count(w.api.lists, "secrets")}
			w.finish()
		})
		return c
	}
	// A group that is ready before the win passes through one more state, and logs that.
	// Quadratic growth would give a factor of 100.
	if few, many := of(10), of(100); many.goroutines > 11*few.goroutines || many.lines > 20*few.lines || many.lists > 2 {
		t.Errorf("10 groups cost %+v, and 100 cost %+v", few, many)
	}
}

func TestResignStopsAllOfAGroupsRunnablesBeforeTheRelease(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		setups := 0
		w.must(w.Group("g", nil, func(mgr manager.Manager) error {
			if setups++; setups > 1 {
				return errors.New("the server is away")
			}
			return errors.Join(w.setUpWithIndex(mgr), mgr.Add(everywhere{w.slowLoop("everywhere")}))
		}))
		w.start()
		w.win <- struct{}{}
		w.expect("everywhere up")
		w.must(w.Operator().Resign("asked"))
		time.Sleep(10 * time.Second)
		w.expect("everywhere down", "release")
		w.expectInformers(1) // although the next setup has failed
		w.finish()
	}, rejoining)
}
