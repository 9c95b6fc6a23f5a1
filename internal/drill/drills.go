package drill

import (
	"context"
	"time"

	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/sleep"
)

// A Drill is one way to make the leader fail.
type Drill struct {
	Name, Description string
	// inflict is called when one replica leads and writes, and the other stands by. It
	// returns once nothing more can come of the fault. A wait that times out is not an
	// error, because the judge sees from the record what did not happen.
	inflict func(context.Context, *round) error
}

// All has the drills in the order in which they run.
var All = []Drill{
	{"term", "The leader gets TERM, as in a rollout.", term},
	{"kill", "The leader is killed, as when it runs out of memory.", kill},
	{"freeze", "The leader is frozen until the standby has taken over, and then wakes.", freeze},
	{"partition", "The leader cannot reach its Lease, while its other requests get through.", partition},
	{"slow-write", "The leader gets TERM while one of its writes is held up on the way.", slowWrite},
	{"lag", "The standby's watches fall behind, and then the leader gets TERM.", lag},
	{"outage", "The API server is down for longer than the Lease lasts.", outage},
	{"second-term", "The leader gets a second TERM signal while one of its writes is held up.", secondTerm},
}

func term(ctx context.Context, r *round) error {
	r.beginFault(judge.SignalOnly)
	r.terminate()
	r.awaitExit(ctx)
	r.awaitSuccessor(ctx)
	return nil
}

func kill(ctx context.Context, r *round) error {
	r.beginFault(judge.SignalOnly)
	r.kill()
	r.awaitSuccessor(ctx)
	return nil
}

func freeze(ctx context.Context, r *round) error {
	// A leader that is frozen while idle has no write half sent, so what it sends
	// after waking is its own decision.
	r.churn.stop()
	r.awaitQuiet(ctx, r.leader, 300*time.Millisecond, 2*time.Second)
	// client-go exits as it wakes if it was frozen during a renewal. Between two renewals,
	// where it spends most of its time, it goes on for a whole renew deadline.
	r.awaitRequest(ctx, r.leaseDuration(), r.leader.sent, judge.Claim, proxy.After(time.Now()))
	sleep.For(ctx, 400*time.Millisecond)
	r.beginFault(judge.Freeze)
	if err := r.leader.Freeze(); err != nil {
		return err
	}
	r.say("froze %s", r.leader.name)
	r.churn.start(ctx)
	r.awaitSuccessor(ctx)

	r.endFault("woke " + r.leader.name)
	if err := r.leader.Thaw(); err != nil {
		return err
	}
	r.watchDeposed(ctx)
	return nil
}

// partition spares the leader's other requests, which is the worst case: a leader
// that is cut off from everything cannot write.
func partition(ctx context.Context, r *round) error {
	r.beginFault(judge.Partition)
	lift := r.leader.proxy.Inject(proxy.Stall(), judge.OnLease)
	r.say("cut %s off from the Lease", r.leader.name)
	r.awaitSuccessor(ctx)
	r.endFault("ended the partition")
	lift()
	r.watchDeposed(ctx)
	return nil
}

func slowWrite(ctx context.Context, r *round) error {
	return terminateDuringWrite(ctx, r, func() {})
}

func secondTerm(ctx context.Context, r *round) error {
	return terminateDuringWrite(ctx, r, func() {
		if !await(ctx, time.Second, r.leader.exited) {
			r.terminate()
		}
	})
}

// terminateDuringWrite holds up a write, sends TERM and calls next. The write goes on
// well before the Lease could expire, so it is late only if the leader releases.
func terminateDuringWrite(ctx context.Context, r *round, next func()) error {
	lift := r.leader.proxy.Inject(proxy.Delay(proxy.UntilLifted).Once(), judge.Work)
	held := r.awaitRequest(ctx, r.workWait(), r.leader.sent, proxy.Faulted)
	r.beginFault(judge.SlowWrite)
	if held {
		r.say("held up a write of %s", r.leader.name)
	}
	r.terminate()
	next()
	sleep.For(ctx, min(r.leaseDuration()*2/5, 6*time.Second)-time.Since(r.fault.Began))
	r.endFault("let the write go on")
	lift()
	if held {
		r.awaitRequest(ctx, patience, r.leader.sent, proxy.Faulted, proxy.Answered)
	}
	r.awaitExit(ctx)
	r.awaitSuccessor(ctx)
	return nil
}

// lag holds the standby's events back until it has won, and then plays them at their
// own pace, so that it sees the last seconds of its predecessor's term as if they were
// now. It spares new watches, so a standby that reads afresh after its win gets the truth.
func lag(ctx context.Context, r *round) error {
	r.beginFault(judge.Lag)
	watches := []proxy.Match{proxy.Not(judge.OnLease), proxy.Before(r.fault.Began)}
	play := r.standby.proxy.Inject(proxy.Lag(proxy.UntilLifted), watches...)
	r.say("held back the watches of %s", r.standby.name)
	sleep.For(ctx, 2*time.Second)
	r.awaitChurnWork(ctx, r.workWait(), r.leader.name, r.fault.Began)
	missed := time.Since(r.fault.Began)
	r.terminate()
	r.awaitExit(ctx)
	won, ok := r.awaitTakeover(ctx)
	if !ok {
		return nil
	}

	r.fault.Behind = time.Since(r.fault.Began)
	lift := r.standby.proxy.Inject(proxy.Lag(r.fault.Behind), watches...)
	play()
	sleep.For(ctx, missed)
	r.endFault("let the watches catch up")
	lift()
	r.awaitWork(ctx, won)
	return nil
}

func outage(ctx context.Context, r *round) error {
	r.beginFault(judge.Outage)
	for _, replica := range r.replicas {
		replica.proxy.Refuse()
	}
	r.say("took the API server away")
	sleep.For(ctx, r.leaseDuration()+time.Second)
	r.endFault("brought the API server back")
	for _, replica := range r.replicas {
		if err := replica.proxy.Heal(); err != nil {
			return err
		}
	}
	// To exit in an outage is no fault, since the kubelet starts the container again.
	if r.standby.exited() {
		var err error
		if r.standby, err = r.start("c"); err != nil {
			return err
		}
	}
	r.awaitSuccessor(ctx)
	if won, _ := r.takeover(); won.Client != r.leader.name {
		r.watchDeposed(ctx)
	}
	return nil
}
