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
// Work that outlasts Options.WorkWarnAfter is logged once with its stack, and shows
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
	w := &work{Work: Work{Goroutine: g.name, Item: item, Started: time.Now()}, stage: g.stage, label: strconv.FormatInt(r.workCount.Add(1), 10)}
	r.mu.Lock()
	r.work[w] = true
	w.timer = time.AfterFunc(min(r.opts.WorkWarnAfter, cmp.Or(r.opts.WorkTimeout, r.opts.WorkWarnAfter)), w.reportStuck)
	r.mu.Unlock()

	// The label lets us find this goroutine's stack if the work gets stuck.
	pprof.SetGoroutineLabels(pprof.WithLabels(ctx, pprof.Labels(workLabel, w.label)))
	return func() {
		w.finish()
		pprof.SetGoroutineLabels(ctx)
	}
}

// A work is one call of Track.
type work struct {
	Work
	stage *stage
	label string

	// Guarded by runner.mu.
	stuck bool
	timer *time.Timer // until it counts as stuck, and then until it times out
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
	stack := r.stacks.since(w.Started).With(runnerLabel, r.id).With(workLabel, w.label).String()

	r.mu.Lock()
	if !r.work[w] { // it has just finished
		r.mu.Unlock()
		return
	}
	if w.stuck = true; r.opts.WorkTimeout > 0 {
		w.timer = time.AfterFunc(r.opts.WorkTimeout-time.Since(w.Started), w.timeOut)
	}
	r.mu.Unlock()

	running := time.Since(w.Started).Round(time.Millisecond)
	r.log(func(l klog.Logger) {
		l.Error(nil, "Work is stuck", "name", w.Goroutine, "item", w.Item, "for", running, "stack", stack)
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

// A stackCache shares one dump among work items that get stuck together. A dump
// visits every goroutine, so one for each of a thousand workers would be costly.
type stackCache struct {
	mu    sync.Mutex
	dump  goroutines.Stacks
	taken time.Time
}

// since returns a dump that was taken after t, and at most a second ago.
func (c *stackCache) since(t time.Time) goroutines.Stacks {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.taken.After(t) || time.Since(c.taken) > time.Second {
		c.taken = time.Now()
		c.dump = goroutines.All()
	}
	return c.dump
}
