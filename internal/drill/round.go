package drill

import (
	"context"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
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
	cluster *cluster
	churn   *churner
	began   time.Time

	recorder        proxy.Recorder
	replicas        []*replica.Replica
	started         []time.Time
	leader, standby *replica.Replica
	leaseDuration   time.Duration

	ready   time.Time
	fault   judge.Fault
	signals []judge.Signal
	overdue time.Duration
}

func (r *round) play(ctx context.Context, d Drill) (judge.Record, error) {
	defer r.close(ctx)
	if err := r.setUp(ctx); err != nil {
		return judge.Record{}, err
	}
	working := r.awaitRequest(ctx, r.workWait(), r.leader.Sent, judge.Work, proxy.After(r.ready))
	if working {
		// This shows whether the standby writes too.
		sleep.For(ctx, time.Second)
	}
	if err := r.checkRunning(ctx); err != nil {
		return judge.Record{}, err
	}
	if working {
		if err := d.inflict(ctx, r); err != nil {
			return judge.Record{}, fmt.Errorf("the drill %s: %w", d.Name, err)
		}
	}

	record := judge.Record{
		Drill: d.Name, Description: d.Description, Requests: r.recorder.Requests(), Ready: r.ready, End: time.Now(),
		Fault: r.fault, Signals: r.signals, Overdue: r.overdue, Churned: r.opts.Churn != nil,
	}
	for i, replica := range r.replicas {
		exited, code := replica.Exit()
		record.Replicas = append(record.Replicas, judge.Replica{Name: replica.Name, Started: r.started[i], Exited: exited, ExitCode: code})
	}
	if ctx.Err() != nil {
		return record, context.Cause(ctx)
	}
	return record, r.cluster.checkNoRival(ctx, r.recorder.Requests)
}

// close ends the replicas, and frees their Leases for the next round.
func (r *round) close(ctx context.Context) {
	if r.churn.stop(); r.churn.failure != nil && ctx.Err() == nil {
		r.say("warning: %v", r.churn.failure)
	}
	for _, replica := range r.replicas {
		_ = replica.Close() // It fails if the operator has a data race, which is not ours to judge.
	}
	r.cluster.tidy(ctx, r.recorder.Requests())
}

func (r *round) say(format string, args ...any) {
	fmt.Fprintf(r.opts.Progress, "  %5.1f s  %s\n", time.Since(r.began).Seconds(), fmt.Sprintf(format, args...))
}

// workWait is how long to wait for a write. Without churn there may never be one.
func (r *round) workWait() time.Duration {
	if r.opts.Churn == nil {
		return 5 * time.Second
	}
	return patience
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
		r.say("sent %s to %s", name, r.leader.Name)
	}
}

// awaitExit waits for the leader to exit after TERM, and kills it as the kubelet would.
func (r *round) awaitExit(ctx context.Context) {
	if len(r.signals) == 0 || await(ctx, gracePeriod-time.Since(r.signals[0].At), r.leader.Exited) || ctx.Err() != nil {
		return
	}
	r.overdue = gracePeriod
	r.kill()
	await(ctx, patience, r.leader.Exited)
}

// awaitSuccessor waits until a replica has taken the Lease and has worked for a moment.
func (r *round) awaitSuccessor(ctx context.Context) {
	if won, ok := r.awaitTakeover(ctx); ok {
		r.awaitWork(ctx, won)
	}
}

func (r *round) awaitTakeover(ctx context.Context) (won history.Holding, ok bool) {
	if r.overdue > 0 {
		return won, false // The drill has its finding, and has taken long enough.
	}
	await(ctx, 2*r.leaseDuration+patience, func() bool {
		won, ok = r.takeover()
		return ok || r.standby.Exited()
	})
	if ok {
		r.say("%s took the Lease at %s", won.Client, plain.Duration(won.From.Sub(r.began)))
	}
	return won, ok
}

func (r *round) takeover() (history.Holding, bool) {
	return judge.Successor(r.recorder.Requests(judge.OnLease), r.fault)
}

func (r *round) awaitWork(ctx context.Context, won history.Holding) {
	limit := patience
	if r.fault.Kind == judge.Outage {
		limit = longestBackoff
	}
	if r.awaitRequest(ctx, limit, proxy.From(won.Client), judge.Work, proxy.After(won.From)) {
		sleep.For(ctx, time.Second)
	}
}

// watchDeposed gives a leader that has lost the Lease the time to show what it does.
// client-go takes a renew deadline to notice, which is less than a lease duration.
func (r *round) watchDeposed(ctx context.Context) {
	if !r.leader.Exited() {
		limit := min(r.leaseDuration, patience)
		r.say("watching %s for up to %s", r.leader.Name, plain.Duration(limit))
		await(ctx, limit, r.leader.Exited)
		sleep.For(ctx, 500*time.Millisecond) // Its last writes may not have their answers yet.
	}
}

// awaitQuiet waits until a replica has sent no write for a period.
func (r *round) awaitQuiet(ctx context.Context, of *replica.Replica, period, limit time.Duration) {
	sleep.For(ctx, period)
	await(ctx, limit, func() bool {
		return len(r.recorder.Requests(of.Sent, judge.Work, proxy.After(time.Now().Add(-period)))) == 0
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
