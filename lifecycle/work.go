package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/goroutines"
	"github.com/stepdown/stepdown/internal/scope"
)

const (
	// workLabel is the pprof label that numbers the work that a goroutine is doing. It does
	// not hold the item, because profiles may be served to anyone.
	workLabel = "work"

	maxItemBytes = 512

	// workTimeoutShutdown limits the shutdown that Options.WorkTimeout begins. The
	// stuck item is unlikely to finish, and the lease is held while we wait for it.
	workTimeoutShutdown = 10 * time.Second
)

// Track tells the Runner that the calling goroutine is working on item, until it
// calls done. Use it around each item in a worker of your own:
//
//	defer lifecycle.Track(ctx, key)()
//
// Work that outlasts Options.WorkWarnAfter is logged once with its place in the code, and shows
// in the metrics and on /debug/lifecycle until it finishes. Work that outlasts
// Options.WorkTimeout makes the Runner shut down and fail. Work that is still in progress
// when [Finishing] ends has been cut off, and the lease is then left to expire. You do not
// need Track in leader init, with package workers, or in a controller-runtime reconciler.
//
// Any goroutine may call Track, but the same one must call done. If ctx does not
// come from a [Runner], Track does nothing.
func Track(ctx context.Context, item string) (done func()) {
	g, ok := goroutineFrom(ctx)
	if !ok {
		return func() {}
	}
	if len(item) > maxItemBytes {
		item = strings.ToValidUTF8(item[:maxItemBytes], "") + "..."
	}
	r := g.stage.runner
	w := &work{
		Work:  Work{Goroutine: g.name, Item: item, Started: time.Now()},
		stage: g.stage, owner: owner{g, scope.ItemOf(ctx)}, label: strconv.FormatInt(r.workCount.Add(1), 10),
	}
	r.mu.Lock()
	r.work[w] = true
	w.countFrom(w.Started)
	r.mu.Unlock()

	// The label lets us find this goroutine's stack if the work gets stuck.
	pprof.SetGoroutineLabels(pprof.WithLabels(ctx, pprof.Labels(workLabel, w.label)))
	return func() {
		w.finish()
		pprof.SetGoroutineLabels(ctx)
	}
}

// MayTake says that the item in progress may spend the next d on purpose, for example in
// waiting for a disk. Options.WorkWarnAfter and Options.WorkTimeout count again from the
// end of that time. ctx is that of the reconcile, of the worker or of leader init.
//
// MayTake does not change what a shutdown waits for, or when it cuts the item off.
func MayTake(ctx context.Context, d time.Duration) {
	g, ok := goroutineFrom(ctx)
	if !ok {
		return
	}
	r, caller := g.stage.runner, owner{g, scope.ItemOf(ctx)}
	r.mu.Lock()
	defer r.mu.Unlock()
	for w := range r.work {
		if w.owner == caller {
			w.timer.Stop()
			w.countFrom(time.Now().Add(max(0, d)))
		}
	}
}

// A work is one call of Track.
type work struct {
	Work
	stage *stage
	owner owner
	label string

	// Guarded by runner.mu.
	since time.Time // when the two limits began to count
	stuck bool
	timer *time.Timer // until it counts as stuck, and then until it times out
}

// An owner is what a context says about the work that it belongs to.
type owner struct {
	goroutine *goroutine
	item      scope.Item
}

// countFrom must be called with runner.mu held.
func (w *work) countFrom(since time.Time) {
	opts := w.stage.runner.opts
	limit := min(opts.WorkWarnAfter, cmp.Or(opts.WorkTimeout, opts.WorkWarnAfter))
	w.since, w.stuck, w.timer = since, false, time.AfterFunc(time.Until(since.Add(limit)), w.reportStuck)
}

func (w *work) String() string { return fmt.Sprintf("%s is on %q", w.Goroutine, w.Item) }

// describeWork says what the named goroutines are working on.
func (r *Runner) describeWork(names []string) (items []string) {
	named := sets.New(names...)
	r.mu.Lock()
	defer r.mu.Unlock()
	for w := range r.work {
		if named.Has(w.Goroutine) {
			items = append(items, w.String())
		}
	}
	slices.Sort(items)
	return truncateNames(items)
}

func (w *work) reportStuck() {
	r := w.stage.runner
	stack := r.stacks.since(w.Started).With(runnerLabel, r.id).With(workLabel, w.label).Brief()

	r.mu.Lock()
	if !r.work[w] || time.Now().Before(w.since) { // it has just finished, or asked for time
		r.mu.Unlock()
		return
	}
	if w.stuck = true; r.opts.WorkTimeout > 0 {
		w.timer = time.AfterFunc(r.opts.WorkTimeout-time.Since(w.since), w.timeOut)
	}
	r.mu.Unlock()

	running := time.Since(w.Started).Round(time.Millisecond)
	r.log(func(l klog.Logger) {
		l.Info("Warning: Work is stuck or slow. If it may take this long, call lifecycle.MayTake",
			"name", w.Goroutine, "item", w.Item, "for", running, "stack", stack)
	})
}

func (w *work) timeOut() {
	r := w.stage.runner
	r.fail(fmt.Errorf("%s: the work on %q has run for longer than the work timeout of %v: its stack is in the log, under \"Work is stuck\"",
		w.Goroutine, w.Item, r.opts.WorkTimeout))
	r.deadline.limitTo(workTimeoutShutdown)
}

func (w *work) finish() {
	s, r := w.stage, w.stage.runner
	if s.term != nil && s.finishing.Err() != nil && !isClosed(s.collected) {
		s.account.cutOff(fmt.Sprintf("%q in %s", w.Item, w.Goroutine))
	}
	r.mu.Lock()
	reported := w.stuck
	delete(r.work, w)
	w.timer.Stop()
	r.mu.Unlock()

	if took := time.Since(w.Started).Round(time.Millisecond); reported {
		r.log(func(l klog.Logger) {
			l.Info("Stuck work has finished", "name", w.Goroutine, "item", w.Item, "took", took)
		})
	}
}

// A stackCache shares one dump among work items that get stuck together, or loops that stop
// together. A dump visits every goroutine, so one for each of a thousand would be costly.
type stackCache struct {
	mu    sync.Mutex
	dump  goroutines.Stacks
	taken time.Time
}

// since returns the goroutines that tracked work runs on or has started, from a dump that
// was taken after t, and at most a second ago.
func (c *stackCache) since(t time.Time) goroutines.Stacks {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.taken.After(t) || time.Since(c.taken) > time.Second {
		c.taken = time.Now()
		c.dump = goroutines.All().Having(workLabel)
	}
	return c.dump
}
