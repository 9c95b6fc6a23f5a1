package ctrlruntime

import (
	"context"
	"errors"
	"net/url"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/internal/scope"
)

// A releasePolicy tells the Runner when the Lease must not be released early.
//
// The stock manager lets the Lease expire unless LeaderElectionReleaseOnCancel is set.
// That gives whatever its runnables have started, such as a call to a cloud API, a whole
// lease duration to end. The adapter takes that wait away only where it has seen all
// work finish, or where the program has set that option.
type releasePolicy struct {
	// grace is how long a reconcile may go on after a stop.
	grace time.Duration

	// cancelSuffices is true if the program has given its word that cancelled work leaves
	// nothing running, or if there is no Lease.
	cancelSuffices bool

	// apiServer is the host of the manager's cluster.
	apiServer string

	// electedIsUsed is true once the program has called Elected. Any of its goroutines
	// may then be acting as the leader.
	electedIsUsed atomic.Bool
}

const releaseAdvice = "set LeaderElectionReleaseOnCancel once all calls to other systems go through lifecycle.Do, GuardHTTP or Command"

// cutOff reports work that a stop has cancelled.
func (p *releasePolicy) cutOff(ctx context.Context, work string) {
	if !p.cancelSuffices {
		scope.From(ctx).CutOff(work + " (" + releaseAdvice + ")")
	}
}

// brokeOff reports whether a reconcile has failed on a call that may go on. A request to the
// API server is left to the guard, which knows when a write can no longer land.
func (p *releasePolicy) brokeOff(err error) bool {
	if request, ok := errors.AsType[*url.Error](err); ok {
		if target, err := url.Parse(request.URL); err == nil && target.Host == p.apiServer {
			return false
		}
	}
	return scope.BrokeOff(err)
}

// opaque wraps the Start of a runnable that is not a controller. The adapter cannot see
// whether that is between two pieces of work, so it counts as cut off if it is still
// running at the stop. One that needs no election counts only if it may have heard of
// the win.
func (p *releasePolicy) opaque(logger klog.Logger, name string, leads bool, start func(context.Context) error) func(context.Context) error {
	if leads && !p.cancelSuffices { // say so now, and not only at the first slow handover
		logger.Info("Warning: if this runnable is still running at a shutdown, the Lease is left to expire. For a quick handover, "+
			"register it with Operator().Lead, or "+releaseAdvice, "runnable", name)
	}
	return func(ctx context.Context) error {
		err := start(ctx)
		// Many runnables start their loop with go, and return. They are still running.
		var backoff retry.Backoff
		for err == nil && leads && !p.cancelSuffices && ctx.Err() == nil && scope.From(ctx).HasStray(ctx) {
			backoff.Wait(ctx)
		}
		switch {
		case ctx.Err() == nil:
		case leads:
			p.cutOff(ctx, "runnable "+name)
		case p.electedIsUsed.Load():
			p.cutOff(ctx, "runnable "+name+", which may act on Elected()")
		}
		return err
	}
}

// awaitStop returns when a term's write loops are asked to stop. It covers the
// goroutines that wait on Elected and are no runnables: nothing stops those but the exit.
func (p *releasePolicy) awaitStop(ctx context.Context) {
	<-ctx.Done()
	if p.electedIsUsed.Load() {
		scope.From(ctx).ReleaseLast("the program uses the manager's Elected()")
	}
}
