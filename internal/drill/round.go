package drill

import (
	"context"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	// patience is how long an operator may take over a step that needs no expiry.
	patience = 20 * time.Second
	// gracePeriod is the kubelet's default time from TERM to KILL.
	gracePeriod = 30 * time.Second
	// longestBackoff is how long client-go's informers may sleep after an outage.
	longestBackoff = time.Minute
)

// A round is one run of one drill. Its waits all end at once when the context does.
type round struct {
	opts    Options
	drill   Drill
	cluster *cluster
	churn   *churner
	began   time.Time

	recorder        proxy.Recorder
	replicas        []*replica
	leader, standby *replica

	ready, steady time.Time
	// idle is true if the leader does not follow the churn, so that the drill cannot pass.
	idle    bool
	fault   judge.Fault
	signals []judge.Signal
	overdue time.Duration
}

func (r *round) play(ctx context.Context) (judge.Record, error) {
	defer r.close(ctx)
	if err := r.setUp(ctx); err != nil {
		return judge.Record{}, err
	}
	if err := r.giveWork(ctx); err != nil {
		return judge.Record{}, err
	}
	// Writes that could not earn a pass can still show a fault.
	working := len(r.recorder.Requests(r.leader.sent, judge.Work, proxy.After(r.ready))) > 0
	if working {
		// This shows whether the standby writes too.
		sleep.For(ctx, time.Second)
	}
	if err := r.checkRunning(ctx); err != nil {
		return judge.Record{}, err
	}
	if working {
		if err := r.drill.inflict(ctx, r); err != nil {
			return judge.Record{}, fmt.Errorf("the drill %s: %w", r.drill.Name, err)
		}
	}

	record := judge.Record{
		Drill: r.drill.Name, Description: r.drill.Description, Requests: r.recorder.Requests(), Ready: r.ready, Steady: r.steady, End: time.Now(),
		Fault: r.fault, Signals: r.signals, Overdue: r.overdue, Churn: r.churn.record(),
	}
	for _, p := range r.replicas {
		life := judge.Replica{Name: p.name, Started: p.started, Exited: p.Exited()}
		if !life.Exited.IsZero() {
			life.ExitCode = p.ExitCode()
		}
		record.Replicas = append(record.Replicas, life)
	}
	if ctx.Err() != nil {
		return record, context.Cause(ctx)
	}
	return record, r.cluster.checkNoRival(ctx, r.recorder.Requests)
}

// giveWork starts the churn, and waits until the leader follows it.
func (r *round) giveWork(ctx context.Context) error {
	if r.idle = r.opts.Churn == nil; r.idle {
		r.awaitRequest(ctx, r.workWait(), r.leader.sent, judge.Work, proxy.After(r.ready))
		return nil
	}
	if err := r.churn.prime(ctx); err != nil {
		return err
	}
	// An operator writes when it first sees an object, even if it ignores the field that has
	// the counter. Only what it writes after that shows that each change gives it work.
	r.idle = !await(ctx, r.workWait(), func() bool {
		return len(r.recorder.Requests(r.leader.sent, proxy.After(r.ready), r.churn.record().Caused)) > 0
	})
	r.awaitQuiet(ctx, r.leader, 500*time.Millisecond, 3*time.Second)
	r.steady = time.Now()
	r.churn.start(ctx)
	r.idle = !r.awaitChurnWork(ctx, r.workWait(), r.leader.name, r.steady)
	return nil
}

// close ends the replicas, and frees their Leases for the next round.
func (r *round) close(ctx context.Context) {
	r.churn.stop()
	for _, replica := range r.replicas {
		replica.close()
	}
	r.cluster.tidy(ctx, r.recorder.Requests())
}

func (r *round) say(format string, args ...any) {
	fmt.Fprintf(r.opts.Progress, "  %5.1f s  %s\n", time.Since(r.began).Seconds(), fmt.Sprintf(format, args...))
}

// workWait is how long to wait for a write. An idle operator may never send one.
func (r *round) workWait() time.Duration {
	if r.idle {
		return 5 * time.Second
	}
	return patience + r.opts.ChurnPeriod
}

// leaseDuration returns the longest duration that the election's Leases have now. A leader
// may change it with any renewal.
func (r *round) leaseDuration() (longest time.Duration) {
	for _, lease := range judge.Elections(r.recorder.Requests(judge.OnLease)) {
		claims := r.recorder.Requests(judge.Claim, proxy.Object(lease.Namespace, lease.Name))
		longest = max(longest, judge.Duration(claims[len(claims)-1]))
	}
	return longest
}

func (r *round) beginFault(kind judge.FaultKind) {
	r.fault = judge.Fault{Kind: kind, Began: time.Now()}
}

func (r *round) endFault(how string) {
	r.say("%s", how)
	r.fault.Ended = time.Now()
}

func (r *round) terminate() { r.signal(judge.Term, syscall.SIGTERM) }

func (r *round) kill() { r.signal(judge.Kill, os.Kill) }

func (r *round) signal(name string, signal os.Signal) {
	// It fails only if the leader has exited by itself, which the record shows.
	if at := time.Now(); r.leader.Signal(signal) == nil {
		r.signals = append(r.signals, judge.Signal{Name: name, At: at})
		r.say("sent %s to %s", name, r.leader.name)
	}
}

// awaitExit waits for the leader to exit after TERM, and kills it as the kubelet would.
func (r *round) awaitExit(ctx context.Context) {
	if len(r.signals) == 0 || await(ctx, gracePeriod-time.Since(r.signals[0].At), r.leader.exited) || ctx.Err() != nil {
		return
	}
	r.overdue = gracePeriod
	r.kill()
	await(ctx, patience, r.leader.exited)
}

// awaitSuccessor waits until a replica has taken the Lease and has worked for a moment.
func (r *round) awaitSuccessor(ctx context.Context) {
	if won, ok := r.awaitTakeover(ctx); ok {
		r.awaitWork(ctx, won)
	}
}

func (r *round) awaitTakeover(ctx context.Context) (won judge.Holding, ok bool) {
	if r.overdue > 0 {
		return won, false // The drill has its finding, and has taken long enough.
	}
	await(ctx, 2*r.leaseDuration()+patience, func() bool {
		won, ok = r.takeover()
		return ok || r.standby.exited()
	})
	if ok {
		r.say("%s took the Lease at %s", won.Client, plain.Duration(won.From.Sub(r.began)))
	}
	return won, ok
}

func (r *round) takeover() (judge.Holding, bool) {
	return judge.Successor(r.recorder.Requests(judge.OnLease), r.fault)
}

func (r *round) awaitWork(ctx context.Context, won judge.Holding) {
	limit := r.workWait()
	if r.fault.Kind == judge.Outage {
		limit += longestBackoff
	}
	if r.awaitChurnWork(ctx, limit, won.Client, won.From) {
		sleep.For(ctx, time.Second)
	}
}

// awaitChurnWork reports whether the server accepts a replica's work on the churned objects in time.
func (r *round) awaitChurnWork(ctx context.Context, limit time.Duration, name string, since time.Time) bool {
	return await(ctx, limit, func() bool {
		return len(r.recorder.Requests(proxy.From(name), proxy.After(since), proxy.Succeeded, r.churn.record().Caused)) > 0
	})
}

// watchDeposed gives a leader that has lost the Lease the time to show what it does.
// client-go takes a renew deadline to notice, which is less than a lease duration.
func (r *round) watchDeposed(ctx context.Context) {
	if !r.leader.exited() {
		limit := min(r.leaseDuration(), patience)
		r.say("watching %s for up to %s", r.leader.name, plain.Duration(limit))
		await(ctx, limit, r.leader.exited)
		sleep.For(ctx, 500*time.Millisecond) // Its last writes may not have their answers yet.
	}
}

// awaitQuiet waits until a replica has sent no write for a period.
func (r *round) awaitQuiet(ctx context.Context, of *replica, period, limit time.Duration) {
	sleep.For(ctx, period)
	await(ctx, limit, func() bool {
		return len(r.recorder.Requests(of.sent, judge.Work, proxy.After(time.Now().Add(-period)))) == 0
	})
}

// awaitRequest reports whether the record has a matching request within the limit.
func (r *round) awaitRequest(ctx context.Context, limit time.Duration, matches ...proxy.Match) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	_, err := r.recorder.Wait(ctx, time.Time{}, matches...)
	return err == nil
}

// await reports whether a condition comes true within the limit. The record has the
// exact times, so polling costs no precision.
func await(ctx context.Context, limit time.Duration, condition func() bool) bool {
	for deadline := time.Now().Add(limit); !condition(); sleep.For(ctx, 50*time.Millisecond) {
		if ctx.Err() != nil || time.Now().After(deadline) {
			return false
		}
	}
	return true
}
