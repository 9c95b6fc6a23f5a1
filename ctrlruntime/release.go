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

// exitAfterLoss is how long the process may outlive its term. The stock manager exits at once,
// but notices the loss a retry period later than we do. Until the exit, a reconcile that
// ignores its context can begin calls that reach into the successor's term.
const exitAfterLoss = 2 * time.Second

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

// opaque wraps the Start of a leader runnable that is not a controller. The adapter cannot
// see whether that is between two pieces of work, so it counts as cut off if it is still
// running at the stop.
func (p *releasePolicy) opaque(logger klog.Logger, name string, start func(context.Context) error) func(context.Context) error {
	if p.cancelSuffices {
		return start
	}
	// Say so now, and not only at the first slow handover.
	logger.Info("Warning: if this runnable is still running at a shutdown, the Lease is left to expire. For a quick handover, "+
		"register it with Operator().Lead, or "+releaseAdvice, "runnable", name)
	return func(ctx context.Context) error {
		err := start(ctx)
		// Many runnables start their loop with go, and return. They are still running.
		var backoff retry.Backoff
		for err == nil && ctx.Err() == nil && scope.From(ctx).HasStray(ctx) {
			backoff.Wait(ctx)
		}
		if ctx.Err() != nil {
			p.cutOff(ctx, "runnable "+name)
		}
		return err
	}
}

// awaitStop returns when a term's write loops are asked to stop. It covers whatever
// waits on Elected: a runnable that needs no election, or a goroutine that nothing stops but
// the exit. Either may be cut off in a call.
func (p *releasePolicy) awaitStop(ctx context.Context) {
	scope.From(ctx).ExitAfterLoss(exitAfterLoss)
	<-ctx.Done()
	if p.electedIsUsed.Load() {
		const work = "the program uses the manager's Elected()"
		p.cutOff(ctx, work)
		scope.From(ctx).ReleaseLast(work)
	}
}
