package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

// settling lets a standby hear of a change, and a finished process be cleared away.
const settling = 200 * time.Millisecond

// A handover is a graceful change of leader, as the proxies saw it. Its release is zero if
// the Lease was left to expire.
type handover struct {
	signalled               time.Time
	release, acquire, write proxy.Request
}

func (h handover) seconds() float64 { return h.write.Answered.Sub(h.signalled).Seconds() }

// leaveWork changes the source behind the leader's back. A successor that found
// nothing to write would seem to take until the next change.
func (f *fleet) leaveWork(ctx context.Context) error {
	f.leader.Proxy.Inject(proxy.Lag(proxy.UntilLifted), proxy.Resource("configmaps"))
	_, err := f.Edit(ctx, harness.Source)
	return err
}

// awaitMoment waits for a random moment of the retry period. A standby that polls
// is first given one period, since it is furthest from its next poll just after
// its first, and TERM at that time would make it look slower than it is.
func (f *fleet) awaitMoment(ctx context.Context) error {
	wait := settling
	if f.contender.polls {
		wait = max(wait, time.Until(f.joined.Add(f.timings.RetryPeriod)))
	}
	return sleep(ctx, wait+rand.N(f.timings.RetryPeriod))
}

// handOver sends TERM to the leader, and returns once it has gone and another works.
func (f *fleet) handOver(ctx context.Context) (h handover, err error) {
	h.signalled = time.Now()
	if err := f.leader.Signal(syscall.SIGTERM); err != nil {
		return h, err
	}
	var successor *replica.Replica
	if successor, h.write, err = f.succession(ctx, h.signalled); err != nil {
		return h, err
	}
	if h.acquire, err = successor.Await(ctx, h.signalled, proxy.Claim, proxy.Succeeded); err != nil {
		return h, err
	}
	err = collect(ctx, f.leader)
	if releases := f.Recorder.Requests(f.leader.Sent, proxy.Release, proxy.Succeeded); len(releases) > 0 {
		h.release = releases[0]
	}
	f.leader, f.standbys = successor, slices.DeleteFunc(f.standbys, func(r *replica.Replica) bool { return r == successor })
	return h, err
}

// timeHandover is the whole of one sample.
func (f *fleet) timeHandover(ctx context.Context) (handover, error) {
	if err := f.leaveWork(ctx); err != nil {
		return handover{}, err
	}
	if err := f.awaitMoment(ctx); err != nil {
		return handover{}, err
	}
	return f.handOver(ctx)
}

// inTurns gives each fleet a standby, and then calls sample for one fleet after the other.
// The order is random, so that none is always first after the processes have started.
func inTurns(ctx context.Context, fleets []*fleet, sample func(*fleet) error) error {
	if err := together(fleets, func(f *fleet) error { return f.fill(ctx, 1) }); err != nil {
		return err
	}
	for _, i := range rand.Perm(len(fleets)) {
		if err := sample(fleets[i]); err != nil {
			return err
		}
	}
	return nil
}

// awaitTurn is awaitMoment for inTurns. It can be short, because the other fleets' turns
// have already taken a random part of the retry period, and our standbys do not poll.
func awaitTurn(ctx context.Context) error { return sleep(ctx, settling+rand.N(settling)) }

// timeTurn is timeHandover for inTurns.
func (f *fleet) timeTurn(ctx context.Context) (handover, error) {
	if err := errors.Join(f.leaveWork(ctx), awaitTurn(ctx)); err != nil {
		return handover{}, err
	}
	return f.handOver(ctx)
}
