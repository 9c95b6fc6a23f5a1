package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"go.uber.org/goleak"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/config"
	ctrlcontroller "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/lifecycle"
)

func TestMain(m *testing.M) {
	// The default handlers share one rate limiter, which cannot serve many fake clocks.
	utilruntime.ErrorHandlers = nil
	goleak.VerifyTestMain(m)
}

// A world is a manager on a fake API server, whose election the test decides.
type world struct {
	Manager
	t      *testing.T
	api    *apiServer
	logger logr.Logger // which discards unless it is set
	win    chan struct{}
	stop   context.CancelFunc
	result chan error

	mu     sync.Mutex
	events []string
}

func inWorld(t *testing.T, opts manager.Options, story func(*testing.T, *world), changes ...func(*rest.Config, *stepdown.Options)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, api: newAPIServer(), win: make(chan struct{}), result: make(chan error, 1)}
		opts.Metrics.BindAddress, opts.MapperProvider = addressOff, w.api.mapper
		cfg, own := w.api.config(), stepdown.Options{Lifecycle: lifecycle.Options{Elector: w}}
		for _, change := range changes {
			change(cfg, &own)
		}
		var err error
		w.Manager, err = NewManager(cfg, opts, own)
		w.must(err)
		t.Cleanup(func() { time.Sleep(time.Minute) }) // for client-go's goroutines that sleep through their cancellation
		story(t, w)
	})
}

func (w *world) Close(context.Context) error { return nil }

func (w *world) Campaign(ctx context.Context) (lifecycle.Term, error) {
	select {
	case <-w.win:
		return term{w, sync.OnceFunc(func() { w.note("expire") })}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

type term struct {
	w       *world
	abandon func()
}

func (term) Identity() string                { return "test" }
func (term) Open()                           {}
func (term) Err() error                      { return nil }
func (term) Lost() <-chan struct{}           { return nil }
func (term) Grace() time.Duration            { return time.Second }
func (t term) Abandon()                      { t.abandon() }
func (t term) Release(context.Context) error { t.w.note("release"); return nil }

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) start() {
	var ctx context.Context
	ctx, w.stop = context.WithCancel(logr.NewContext(w.t.Context(), w.logger))
	go func() { w.result <- w.Start(ctx) }()
}

// finish stops the manager, which must end cleanly.
func (w *world) finish() {
	w.t.Helper()
	w.stop()
	w.must(<-w.result)
}

func (w *world) note(event string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.events = append(w.events, event)
}

// expect lets a second pass, and takes the events since its last call.
func (w *world) expect(want ...string) {
	w.t.Helper()
	time.Sleep(time.Second)
	w.expectNow(want...)
}

func (w *world) expectNow(want ...string) {
	w.t.Helper()
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	if !slices.Equal(w.events, want) {
		w.t.Errorf("got the events %q, want %q", w.events, want)
	}
	w.events = nil
}

func (w *world) loop(name string) manager.RunnableFunc {
	return func(ctx context.Context) error {
		w.note(name + " up")
		<-ctx.Done()
		w.note(name + " down")
		return nil
	}
}

// slowLoop takes six seconds to stop.
func (w *world) slowLoop(name string) manager.RunnableFunc {
	return func(ctx context.Context) error {
		w.note(name + " up")
		<-ctx.Done()
		time.Sleep(6 * time.Second)
		w.note(name + " down")
		return nil
	}
}

type everywhere struct{ manager.Runnable }

func (everywhere) NeedLeaderElection() bool { return false }

// addController adds a controller whose source gives it one request.
func (w *world) addController(name string, work func(context.Context)) {
	c, err := ctrlcontroller.New(name, w, ctrlcontroller.Options{
		SkipNameValidation: new(true),
		Reconciler: reconcile.Func(func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
			work(ctx)
			return reconcile.Result{}, nil
		}),
	})
	w.must(err)
	w.must(c.Watch(source.Func(func(_ context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
		w.note(name + " warm")
		queue.Add(reconcile.Request{NamespacedName: types.NamespacedName{Namespace: "shop", Name: "cart"}})
		return nil
	})))
}

func (w *world) elected() bool {
	select {
	case <-w.Elected():
		return true
	default:
		return false
	}
}

// releasing is for a test whose runnables are still running at the stop.
var releasing = manager.Options{LeaderElectionReleaseOnCancel: true}

func TestRunnablesKeepTheirPlaces(t *testing.T) {
	inWorld(t, releasing, func(t *testing.T, w *world) {
		w.must(w.Add(w.loop("leader")))
		w.must(w.Add(everywhere{w.slowLoop("helper")}))
		w.start()
		if w.expect("helper up"); w.elected() {
			t.Error("a standby says that it is elected")
		}
		close(w.win)
		if w.expect("leader up"); !w.elected() {
			t.Error("the leader does not say that it is elected")
		}
		w.finish()
		w.expect("leader down", "helper down", "release")
	})
}

func TestRunnablesAddedLateKeepTheirPlaces(t *testing.T) {
	inWorld(t, releasing, func(t *testing.T, w *world) {
		w.start()
		w.expect()
		w.must(w.Add(w.loop("leader")))
		w.must(w.Add(everywhere{w.slowLoop("helper")}))
		w.expect("helper up")
		close(w.win)
		w.expect("leader up")
		w.addController("late", func(context.Context) { w.note("reconciled") })
		w.expect("late warm", "reconciled")
		w.finish()
		w.expect("leader down", "helper down", "release")
		if w.Add(w.loop("too late")) == nil {
			t.Error("a stopped manager took a runnable")
		}
	})
}

func TestAWarmedUpStandbyStopsWithoutReconciling(t *testing.T) {
	inWorld(t, manager.Options{Controller: config.Controller{EnableWarmup: new(true)}}, func(_ *testing.T, w *world) {
		w.addController("web", func(context.Context) { w.note("reconciled") })
		w.start()
		w.expect("web warm")
		w.stop()
		w.must(<-w.result)
		w.expect()
	})
}

func TestSlowReconcilerKeepsTheLease(t *testing.T) {
	inWorld(t, manager.Options{GracefulShutdownTimeout: new(2 * time.Minute), LeaderElectionReleaseOnCancel: true}, func(_ *testing.T, w *world) {
		w.addController("web", func(ctx context.Context) {
			<-ctx.Done()
			time.Sleep(90 * time.Second)
			w.note("reconciled")
		})
		close(w.win)
		w.start()
		w.expect("web warm")
		w.stop()
		w.must(<-w.result)
		w.expect("reconciled", "release")
	})
}

func TestHungReconcilerIsNamedAtTheManagersTimeout(t *testing.T) {
	inWorld(t, manager.Options{GracefulShutdownTimeout: new(time.Minute)}, func(t *testing.T, w *world) {
		w.addController("web", func(context.Context) { <-t.Context().Done() })
		close(w.win)
		w.start()
		w.expect("web warm")
		w.stop()
		began := time.Now()
		stuck, ok := errors.AsType[*lifecycle.StuckError](<-w.result)
		if !ok || !slices.Equal(stuck.Names, []string{"web"}) || time.Since(began).Truncate(time.Second) != time.Minute {
			t.Errorf("got %v after %v, want web to be stuck after 1m", stuck, time.Since(began))
		}
		w.expect("expire")
	})
}

func TestAShutdownTimesOutAsTheStockManagersDoes(t *testing.T) {
	inWorld(t, releasing, func(t *testing.T, w *world) {
		w.must(w.Add(manager.RunnableFunc(func(context.Context) error { <-t.Context().Done(); return nil })))
		close(w.win)
		w.start()
		w.expect()
		w.stop()
		began := time.Now()
		if err := <-w.result; !errors.Is(err, context.DeadlineExceeded) || time.Since(began).Truncate(time.Second) != 30*time.Second {
			t.Errorf("got %v after %v, want a DeadlineExceeded after 30s", err, time.Since(began))
		}
		w.expect("expire")
	})
}

func TestAReconcileCanSayThatItMayTakeLong(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		var first atomic.Bool
		addTyped(w, ctrlcontroller.Options{MaxConcurrentReconciles: 2}, func(ctx context.Context) {
			time.Sleep(time.Second) // until both have begun
			if !first.Swap(true) {
				lifecycle.MayTake(ctx, 5*time.Minute)
			}
			time.Sleep(90 * time.Second)
		}, requests("a", "b")...)
		close(w.win)
		w.start()
		time.Sleep(80 * time.Second)
		if stuck := w.Operator().Status().StuckWork; len(stuck) != 1 {
			t.Errorf("got %+v, want only the reconcile that has said nothing", stuck)
		}
		time.Sleep(time.Minute)
		w.finish()
	})
}

func TestAControllerThatNeedsNoElectionKnowsWhenItsProcessLeads(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		addTyped(w, ctrlcontroller.Options{NeedLeaderElection: new(false)}, func(ctx context.Context) {
			ask := func() {
				_, err := lifecycle.Leading(ctx)
				w.note(fmt.Sprint(err == nil, lifecycle.Do(ctx, func(context.Context) error { return nil }) == nil))
			}
			ask()
			<-w.Elected()
			ask()
		}, requests("a")...)
		w.start()
		w.expect("false false")
		close(w.win)
		w.expect("true true")
		w.finish()
	})
}

func TestAStuckReconcileIsNamedWhileItIsStuck(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.addController("web", func(context.Context) { time.Sleep(90 * time.Second) })
		close(w.win)
		w.start()
		time.Sleep(80 * time.Second)
		if stuck := w.Operator().Status().StuckWork; len(stuck) != 1 || stuck[0].Goroutine != "web" || stuck[0].Item != "shop/cart" {
			t.Errorf("got %+v, want shop/cart to be stuck in web", stuck)
		}
		w.finish()
	})
}

func TestElectedClosesAfterLeaderInit(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		finishInit := make(chan struct{})
		w.Operator().Init("migrate", func(context.Context) error { <-finishInit; return nil })
		close(w.win)
		w.start()
		w.expect()
		w.must(w.Add(w.loop("late")))
		if w.expect(); w.elected() {
			t.Error("Elected closed during leader init")
		}
		close(finishInit)
		if w.expect("late up"); !w.elected() {
			t.Error("Elected did not close")
		}
		w.finish()
	})
}

func TestAnErrorWhileStoppingIsNoFailure(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		w.must(w.Add(manager.RunnableFunc(func(ctx context.Context) error {
			<-ctx.Done()
			return errors.New("the server is closed")
		})))
		close(w.win)
		w.start()
		w.expect()
		w.finish()
	})
}

func failOnPurpose(context.Context) error { return errors.New("out of cheese") }

func TestFailureNamesTheRunnable(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.must(w.Add(manager.RunnableFunc(failOnPurpose)))
		close(w.win)
		w.start()
		if err := <-w.result; err == nil || !strings.Contains(err.Error(), "ctrlruntime.failOnPurpose: out of cheese") {
			t.Errorf("got %v", err)
		}
		w.expect("release")
	})
}

func TestBaseContextGivesItsValuesAndItsEnd(t *testing.T) {
	type key struct{}
	var end context.CancelFunc
	opts := manager.Options{BaseContext: func() (ctx context.Context) {
		ctx, end = context.WithCancel(context.WithValue(context.Background(), key{}, "value"))
		return ctx
	}}
	inWorld(t, opts, func(_ *testing.T, w *world) {
		w.must(w.Add(manager.RunnableFunc(func(ctx context.Context) error {
			value, _ := ctx.Value(key{}).(string)
			w.note(value)
			return nil // as a runnable may
		})))
		close(w.win)
		w.start()
		w.expect("value")
		end()
		w.expect("release")
		w.must(<-w.result)
	})
}

func TestASecondStartFailsAndLeavesTheFirstAlone(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.start()
		w.expect()
		if err := w.Start(t.Context()); err == nil || err.Error() != "manager already started" {
			t.Errorf("got %v, want the stock manager's error", err)
		}
		w.finish()
	})
}
