package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"runtime/pprof"
	"strconv"
	"strings"
	"time"

	"k8s.io/klog/v2"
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
// Options.WorkTimeout makes the Runner shut down and fail. You do not need Track in
// leader init, with package workers, or in a controller-runtime reconciler.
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
	w := &work{Work: Work{Goroutine: g.name, Item: item, Started: time.Now()}, runner: r, label: strconv.FormatInt(r.workCount.Add(1), 10)}

	// The label lets us find this goroutine's stack if the work gets stuck.
	pprof.SetGoroutineLabels(pprof.WithLabels(ctx, pprof.Labels(workLabel, w.label)))
	timer := time.AfterFunc(min(r.opts.WorkWarnAfter, cmp.Or(r.opts.WorkTimeout, r.opts.WorkWarnAfter)), w.reportStuck)
	return func() {
		if !timer.Stop() {
			w.finishStuck()
		}
		pprof.SetGoroutineLabels(ctx)
	}
}

// A work is one call of Track. The Runner learns of it only if it gets stuck, so
// work that finishes in time takes none of the Runner's locks.
type work struct {
	Work
	runner *Runner
	label  string

	// Guarded by runner.mu.
	finished bool
	timeout  *time.Timer
}

func (w *work) reportStuck() {
	r := w.runner
	stack := r.stacks.since(w.Started).withLabels(nameLabel, w.Goroutine, workLabel, w.label)

	r.mu.Lock()
	if w.finished {
		r.mu.Unlock()
		return
	}
	r.stuckWork[w] = true
	if r.opts.WorkTimeout > 0 {
		w.timeout = time.AfterFunc(r.opts.WorkTimeout-time.Since(w.Started), w.timeOut)
	}
	r.mu.Unlock()

	running := time.Since(w.Started).Round(time.Millisecond)
	r.log(func(l klog.Logger) {
		l.Error(nil, "Work is stuck", "name", w.Goroutine, "item", w.Item, "for", running, "stack", stack)
	})
}

func (w *work) timeOut() {
	r := w.runner
	r.fail(fmt.Errorf("%s: the work on %q has run for longer than the work timeout of %v: its stack is in the log, under \"Work is stuck\"",
		w.Goroutine, w.Item, r.opts.WorkTimeout))
	r.deadline.limitTo(workTimeoutShutdown)
}

func (w *work) finishStuck() {
	r := w.runner
	r.mu.Lock()
	reported := r.stuckWork[w]
	w.finished = true
	delete(r.stuckWork, w)
	if w.timeout != nil {
		w.timeout.Stop()
	}
	r.mu.Unlock()

	if took := time.Since(w.Started).Round(time.Millisecond); reported {
		r.log(func(l klog.Logger) {
			l.Info("Stuck work has finished", "name", w.Goroutine, "item", w.Item, "took", took)
		})
	}
}
