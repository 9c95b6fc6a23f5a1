package conditions

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

// With the backoff below, the ten pauses between these attempts add up to about
// ten seconds, which is long enough for etcd to elect a new leader.
const maxAttempts = 11

func newBackoff() wait.Backoff {
	return wait.Backoff{Duration: 10 * time.Millisecond, Factor: 2, Jitter: 0.1, Steps: maxAttempts}
}

// Retry calls work until it succeeds or fails with an error that is not
// transient. It gives up after about ten seconds, and returns the last error.
//
// stop is the write loop's own context. When it ends, Retry makes no further
// attempt. work receives [lifecycle.Finishing](stop), so an attempt in progress
// can complete, and there is always at least one attempt. To keep retrying during
// a shutdown, as a final status update should, pass the finishing context as
// stop.
//
// If stop has a deadline, the context that work receives has it too.
func Retry(stop context.Context, work func(context.Context) error) error {
	return retry(stop, work, func(attempt int, _ classification) bool { return attempt < maxAttempts })
}

// retry calls work with backoff. It passes the outcome of each attempt to
// shouldRetry, and tries again only if that returns true and the error is
// transient.
func retry(stop context.Context, work func(context.Context) error, shouldRetry func(attempt int, c classification) bool) error {
	ctx := lifecycle.Finishing(stop)
	if deadline, ok := stop.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}

	backoff := newBackoff()
	for attempt := 1; ; attempt++ {
		err := work(ctx)
		if err != nil && errors.Is(ctx.Err(), context.Canceled) {
			// The cancellation may have caused the error, so do not classify it.
			// Missing the caller's deadline, in contrast, is a failure of the work.
			return err
		}
		if c := classify(err); !shouldRetry(attempt, c) || len(c.transient) == 0 || c.interrupted || stop.Err() != nil {
			return err
		}

		pause := backoff.Step()
		klog.FromContext(stop).V(2).Info("Retrying", "attempt", attempt, "in", pause, "err", err)
		if !sleep.For(stop, pause) {
			return err
		}
	}
}
