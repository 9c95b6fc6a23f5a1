package ctrlruntime

import (
	"context"
	"errors"
	"net"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	ctrlcontroller "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

// A jobID is a request type of the program's own.
type jobID struct{ number int }

// addTyped adds a controller with one worker, and queues requests.
func addTyped[request comparable](w *world, opts ctrlcontroller.TypedOptions[request], work func(context.Context), requests ...request) {
	opts.SkipNameValidation = new(true)
	if opts.Reconciler == nil {
		opts.Reconciler = reconcile.TypedFunc[request](func(ctx context.Context, _ request) (reconcile.Result, error) {
			work(ctx)
			return reconcile.Result{}, nil
		})
	}
	c, err := ctrlcontroller.NewTyped("web", w, opts)
	w.must(err)
	w.must(c.Watch(source.TypedFunc[request](func(_ context.Context, queue workqueue.TypedRateLimitingInterface[request]) error {
		for _, r := range requests {
			queue.Add(r)
		}
		return nil
	})))
}

func requests(names ...string) (all []reconcile.Request) {
	for _, name := range names {
		all = append(all, reconcile.Request{NamespacedName: types.NamespacedName{Name: name}})
	}
	return all
}

// controllerForms has each sort of controller whose reconciles the adapter can see. All
// get two items.
var controllerForms = map[string]func(*world, func(context.Context)){
	"plain": func(w *world, work func(context.Context)) {
		addTyped(w, ctrlcontroller.Options{}, work, requests("a", "b")...)
	},
	"client-go's queue": func(w *world, work func(context.Context)) {
		addTyped(w, ctrlcontroller.Options{UsePriorityQueue: new(false)}, work, requests("a", "b")...)
	},
	"warmed up": func(w *world, work func(context.Context)) {
		addTyped(w, ctrlcontroller.Options{EnableWarmup: new(true)}, work, requests("a", "b")...)
	},
	"on every replica": func(w *world, work func(context.Context)) {
		addTyped(w, ctrlcontroller.Options{NeedLeaderElection: new(false)}, work, requests("a", "b")...)
	},
	"own request type": func(w *world, work func(context.Context)) {
		addTyped(w, ctrlcontroller.TypedOptions[jobID]{}, work, jobID{1}, jobID{2})
	},
}

// call is a call to another system that takes so long.
func (w *world) call(takes time.Duration) func(context.Context) {
	return func(ctx context.Context) {
		if sleep.For(ctx, takes) {
			w.note("finished")
		} else {
			w.note("cancelled")
		}
	}
}

// stopsAfter leads for a second, stops the manager, and expects these events within
// exactly that time, give or take a poll.
func (w *world) stopsAfter(took time.Duration, events ...string) {
	w.t.Helper()
	close(w.win)
	w.start()
	time.Sleep(time.Second)
	began := time.Now()
	w.finish()
	if got := time.Since(began); got < took || got > took+100*time.Millisecond {
		w.t.Errorf("stopping took %v, want %v", got, took)
	}
	w.expect(events...)
}

func TestAReconcileFinishesAndNoOtherBegins(t *testing.T) {
	for name, add := range controllerForms {
		t.Run(name, func(t *testing.T) {
			inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
				add(w, w.call(3*time.Second))
				w.stopsAfter(2*time.Second, "finished", "release")
			})
		})
	}
}

func TestAnIdleControllerStopsAtOnce(t *testing.T) {
	for name, add := range controllerForms {
		t.Run(name, func(t *testing.T) {
			inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
				add(w, func(context.Context) {})
				w.stopsAfter(0, "release")
			})
		})
	}
}

// expiring records the work for which the Lease is left to expire.
func (w *world) expiring() *string {
	var line string
	w.logger = funcr.New(func(_, text string) {
		if strings.Contains(text, "left to expire") {
			line = text
		}
	}, funcr.Options{})
	return &line
}

func TestAReconcileThatOutlastsItsGraceIsNamedAndTheLeaseExpires(t *testing.T) {
	for name, add := range controllerForms {
		t.Run(name, func(t *testing.T) {
			inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
				line := w.expiring()
				add(w, w.call(8*time.Second))
				if w.stopsAfter(reconcileGrace, "cancelled", "expire"); !strings.Contains(*line, "in controller web") {
					t.Errorf("got the log line %q, want the reconcile's name", *line)
				}
			})
			inWorld(t, releasing, func(_ *testing.T, w *world) {
				add(w, w.call(8*time.Second))
				w.stopsAfter(reconcileGrace, "cancelled", "release")
			})
		})
	}
}

func TestOnlyWorkThatMayGoOnMakesTheLeaseExpire(t *testing.T) {
	idle := manager.RunnableFunc(untilStopped)
	failing := func(err error) func(*world) {
		return func(w *world) {
			fail := reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) {
				time.Sleep(time.Second + time.Millisecond) // this world's elector remembers nothing from before the stop
				return reconcile.Result{}, err
			})
			addTyped(w, ctrlcontroller.Options{Reconciler: fail}, nil, requests("a")...)
		}
	}
	for name, c := range map[string]struct {
		add  func(*world)
		want string
	}{
		"a leader runnable":     {func(w *world) { w.must(w.Add(idle)) }, "expire"},
		"one that has returned": {func(w *world) { w.must(w.Add(manager.RunnableFunc(func(context.Context) error { return nil }))) }, "release"},
		"one that has left its loop behind": {func(w *world) {
			w.must(w.Add(manager.RunnableFunc(func(ctx context.Context) error { go func() { <-ctx.Done() }(); return nil })))
		}, "expire"},
		"a goroutine of a reconcile": {func(w *world) {
			addTyped(w, ctrlcontroller.Options{}, func(ctx context.Context) { go func() { <-ctx.Done() }() }, requests("a")...)
		}, "expire"},
		"one that has ended": {func(w *world) {
			addTyped(w, ctrlcontroller.Options{}, func(context.Context) { go time.Sleep(time.Millisecond) }, requests("a")...)
		}, "release"},
		"a reconcile whose call timed out": {failing(&url.Error{Op: "Post", URL: "http://disks.invalid", Err: os.ErrDeadlineExceeded}), "expire"},
		"one whose call was to the API server": {func(w *world) {
			failing(&url.Error{Op: "Post", URL: w.GetConfig().Host + "/api", Err: os.ErrDeadlineExceeded})(w)
		}, "release"},
		"one whose call was never sent":         {failing(&net.OpError{Op: "dial", Err: os.ErrDeadlineExceeded}), "release"},
		"one whose call was answered":           {failing(errors.New("no quota")), "release"},
		"a runnable in a group":                 {func(w *world) { w.must(w.Group("g", nil, func(mgr manager.Manager) error { return mgr.Add(idle) })) }, "expire"},
		"a loop of the Operator":                {func(w *world) { w.Operator().Lead("loop", idle) }, "release"},
		"a runnable on every replica":           {func(w *world) { w.must(w.Add(everywhere{idle})) }, "release"},
		"the same, with Elected":                {func(w *world) { w.Elected(); w.must(w.Add(everywhere{idle})) }, "expire"},
		"a runnable with a cache, with Elected": {func(w *world) { w.Elected(); w.must(w.Add(secondCluster{idle, w.GetCache()})) }, "expire"},
		"a stock cache":                         {func(w *world) { cacheMakers["a second cluster"](w) }, "release"},
		"nothing but a call of Elected":         {func(w *world) { w.Elected() }, "expire"},
		"a controller whose reconciles cannot be seen": {func(w *world) {
			addTyped(w, ctrlcontroller.TypedOptions[jobID]{UsePriorityQueue: new(false)}, func(context.Context) {}, jobID{1})
		}, "expire"},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
				c.add(w)
				w.stopsAfter(0, c.want)
			})
			inWorld(t, releasing, func(_ *testing.T, w *world) {
				c.add(w)
				w.stopsAfter(0, "release")
			})
		})
	}
}

func TestAReconcileThatTimesOutHasBeenCutOff(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		addTyped(w, ctrlcontroller.Options{ReconciliationTimeout: 2 * time.Second}, w.call(time.Minute), requests("a")...)
		w.stopsAfter(time.Second, "cancelled", "expire")
	})
}

func TestTheReleaseComesLastOnlyIfTheProgramAsksForElected(t *testing.T) {
	for asks, want := range map[bool][]string{false: {"release", "server down"}, true: {"server down", "release"}} {
		inWorld(t, releasing, func(_ *testing.T, w *world) {
			w.Operator().Serve("server", asServer(nil, func(ctx context.Context) error {
				<-ctx.Done()
				w.note("server down")
				return nil
			}))
			// None of this leaves a goroutine that looks like work: the source's handler, the
			// informer that a read starts, and the first use of a recorder.
			w.api.create("configmaps", "old")
			w.watch("kind", w.GetCache(), &corev1.ConfigMap{})
			addTyped(w, ctrlcontroller.Options{}, func(ctx context.Context) {
				w.GetEventRecorder("web")
				w.must(w.GetClient().List(ctx, &corev1.SecretList{}))
			}, requests("a")...)
			if asks {
				w.Elected()
			}
			close(w.win)
			w.start()
			w.expect("reconciled old")
			w.finish()
			w.expect(want...)
		})
	}
}

func TestALeaderRunnableIsNamedWhenItIsAdded(t *testing.T) {
	var lines []string
	logger := funcr.New(func(_, line string) { lines = append(lines, line) }, funcr.Options{})
	inWorld(t, manager.Options{Logger: logger}, func(t *testing.T, w *world) {
		w.must(w.Add(manager.RunnableFunc(untilStopped)))
		if len(lines) != 1 || !strings.Contains(lines[0], "untilStopped") || !strings.Contains(lines[0], "LeaderElectionReleaseOnCancel") {
			t.Errorf("got %q, want the runnable's name and the fix", lines)
		}
	})
}

func TestEveryRunnableStartsBeforeElectedCloses(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		const runnables = 200
		var started atomic.Int32
		for range runnables {
			w.must(w.Add(manager.RunnableFunc(func(context.Context) error { started.Add(1); return nil })))
		}
		close(w.win)
		w.start()
		<-w.Elected()
		if w.finish(); started.Load() != runnables {
			t.Errorf("%d of %d runnables started", started.Load(), runnables)
		}
	})
}

// A losingElector's one term ends after a second.
type losingElector struct {
	term
	lost context.Context
}

func (e losingElector) Campaign(context.Context) (lifecycle.Term, error) { return e, nil }
func (losingElector) Close(context.Context) error                        { return nil }
func (e losingElector) Err() error                                       { return e.lost.Err() }
func (e losingElector) Lost() <-chan struct{}                            { return e.lost.Done() }
func (losingElector) Grace() time.Duration                               { return 5 * time.Second }
func (losingElector) Abandon()                                           {}

func TestAReconcileThatIgnoresALossGetsNoMoreTimeThanOnTheStockManager(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		addTyped(w, ctrlcontroller.Options{}, func(context.Context) { time.Sleep(30 * time.Second) }, requests("a")...)
		began := time.Now()
		w.start()
		if err, took := <-w.result, time.Since(began); err == nil || took != time.Second+exitAfterLoss {
			t.Errorf("Start returned %v after %v", err, took)
		}
	}, func(_ *rest.Config, own *stepdown.Options) {
		lost, lose := context.WithCancel(context.Background())
		time.AfterFunc(time.Second, lose)
		own.Lifecycle.Elector = losingElector{lost: lost}
	})
}
