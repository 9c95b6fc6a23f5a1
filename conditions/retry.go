package conditions

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// The pause doubles, so the ten between these attempts come to about ten
// seconds: enough for etcd to elect a leader.
const (
	maxAttempts = 11
	firstPause  = 10 * time.Millisecond
	jitter      = 0.1
)

// Retry calls work until it returns no transient error, for about ten seconds at
// most, and returns its last error.
//
// stop is the write loop's own context, and ends the retrying at once. work is
// given [lifecycle.Finishing](stop), so an attempt in progress is finished, and
// there is always one attempt. To go on retrying through a step-down, as a final
// status write should, pass the finishing context as stop.
func Retry(stop context.Context, work func(context.Context) error) error {
	return retry(stop, work, func(attempt int, _ verdict) bool { return attempt < maxAttempts })
}

// retry tells persist of each attempt that says something about the work, and
// makes another only if that agrees.
func retry(stop context.Context, work func(context.Context) error, persist func(attempt int, v verdict) bool) error {
	ctx := lifecycle.Finishing(stop)
	pause := firstPause
	for attempt := 1; ; attempt++ {
		err := work(ctx)
		if err != nil && ctx.Err() != nil {
			return err // whatever it says, the end of the context may be its cause
		}
		if v := judge(err); !persist(attempt, v) || len(v.transient) == 0 || v.interrupted || stop.Err() != nil {
			return err
		}

		klog.FromContext(stop).V(2).Info("Retrying", "attempt", attempt, "in", pause, "err", err)
		select {
		case <-time.After(wait.Jitter(pause, jitter)):
		case <-stop.Done():
			return err
		}
		pause *= 2
	}
}
