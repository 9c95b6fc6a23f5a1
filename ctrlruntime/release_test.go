package ctrlruntime

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	ctrlcontroller "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stepdown/stepdown/internal/sleep"
)

// A jobID is a request type of the program's own.
type jobID struct{ number int }

// addTyped adds a controller with one worker, and queues requests.
func addTyped[request comparable](w *world, opts ctrlcontroller.TypedOptions[request], work func(context.Context), requests ...request) {
	opts.SkipNameValidation = new(true)
	opts.Reconciler = reconcile.TypedFunc[request](func(ctx context.Context, _ request) (reconcile.Result, error) {
		work(ctx)
		return reconcile.Result{}, nil
	})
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
