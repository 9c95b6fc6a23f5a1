package stepdowntest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	// startLimit is how much fake time servers and caches get to become ready.
	startLimit = 10 * time.Minute
	// maxReflectorBackoff is how long an informer can ignore its cancellation.
	maxReflectorBackoff = time.Minute
)

var lastID atomic.Int64

// A Replica is one copy of an operator under test. Register caches, loops and groups on
// it before the first step, and leave it to the steps to call the Runner's Run. The
// Runner logs to the test's log.
//
// The steps are Start, Win, Lose and Terminate. Call them from the test's own goroutine.
// Each returns when all goroutines have reacted and are blocked again.
type Replica struct {
	*lifecycle.Runner

	// id tells this test's goroutines from those of other tests.
	id   string
	opts lifecycle.Options

	// These belong to the bubble. exited is nil until the first step.
	t       *testing.T
	ctx     context.Context
	elector *elector
	exited  chan struct{}
	checked bool // true once the exit has been checked for hangs and leaks

	// Run also reads these from outside the bubble.
	result                          atomic.Pointer[error]
	reportedFailure, reportedStacks atomic.Bool
	// stalled is true once Run has given up on the test.
	stalled atomic.Bool
}

func newReplica(opts lifecycle.Options) *Replica {
	return &Replica{id: strconv.FormatInt(lastID.Add(1), 10), opts: opts}
}

func (r *Replica) enterBubble(ctx context.Context, t *testing.T) {
	t.Helper()
	logger := ktesting.NewLogger(t, ktesting.NewConfig(ktesting.Verbosity(0)))
	r.t, r.ctx, r.elector = t, klog.NewContext(ctx, logger), newElector()
	r.opts.Elector = r.elector
	r.Runner = lifecycle.New(r.opts)
}

// Start runs the replica until it is a standby: its servers are up, its caches have
// synced and its background loops have started. Win calls Start, so you need it only to
// test a standby.
func (r *Replica) Start() {
	r.t.Helper()
	if r.exited != nil {
		r.reporter().Fatal("Start: the replica has already started")
	}
	r.exited = make(chan struct{})
	go func() {
		defer close(r.exited)
		r.result.Store(new(r.Run(r.ctx)))
	}()
	r.awaitStandby()
}

// Win gives the Lease to the replica, whose caches then catch up and whose leader init
// and write loops start. Once the replica is a standby, Win lets no time pass. If leader
// init takes time, sleep to let it finish.
func (r *Replica) Win() {
	r.t.Helper()
	switch {
	case r.exited == nil:
		r.Start()
	case r.hasExited():
		r.reporter().Fatal("Win: the replica has exited. Only one with Options.Rejoin campaigns again after it has lost the Lease")
	default:
		r.awaitStandby()
	}
	if !r.hasExited() {
		r.elector.grant()
		synctest.Wait()
	}
}

// Lose takes the Lease away, and waits until the write loops have returned. They get five
// seconds, as at the default timings, and their [lifecycle.Finishing] context ends at
// once. The replica then exits, which does not fail the test. With Options.Rejoin it
// becomes a standby instead, and can Win again.
func (r *Replica) Lose() {
	r.t.Helper()
	synctest.Wait()
	if !r.elector.leading() {
		r.reporter().Fatal("Lose: the replica does not hold the Lease: call Win first")
	}
	if !r.opts.Rejoin {
		r.checkGroups()
	}
	r.elector.revoke()
	r.awaitStandby()
	r.failOnLeak(goroutinesOf(r.id).filter(func(g goroutine) bool { return g.role == names.RoleWrite || g.role == names.RoleInit }))
}

// Terminate begins the graceful shutdown that TERM would, and waits until the replica has
// exited. It sends no real signal.
func (r *Replica) Terminate() {
	r.t.Helper()
	if r.exited == nil {
		r.reporter().Fatal("Terminate: the replica has not started: call Win or Start first")
	}
	r.checkGroups()
	r.Stop("received signal: terminated")
	r.checkExit()
}

// Released reports whether the replica's latest term has ended with a release, which lets
// a successor start at once. It has not if work was cut off during the shutdown, or if the
// Lease was lost.
func (r *Replica) Released() bool {
	synctest.Wait()
	return r.elector.last != nil && errors.Is(r.elector.last.Err(), errReleased)
}

// Err returns the failure that made the replica exit, such as a loop's error or panic.
// If the replica is shutting down, Err first waits for that. It returns nil if the
// replica is running or has stopped cleanly, and does not count the loss of the Lease.
//
// A failure that Err has returned does not fail the test. A hang or a leak always does.
func (r *Replica) Err() error {
	r.t.Helper()
	synctest.Wait()
	if r.exited == nil || !r.isStopping() {
		return nil
	}
	r.checkExit()
	r.reportedFailure.Store(true)
	return r.exitFailure()
}

// finish runs when the test function has returned, or has called t.Fatal.
func (r *Replica) finish() {
	r.t.Helper()
	if r.exited == nil {
		if !r.t.Failed() && !r.t.Skipped() {
			r.reporter().Error("the replica never started, so none of its loops ran: call Win or Start")
		}
		return
	}
	defer func() { // deferred, because Terminate can end the test
		r.t.Helper()
		if err := r.exitFailure(); err != nil && !r.reportedFailure.Swap(true) {
			r.reporter().Errorf("the replica failed: %v", err)
		}
	}()
	r.Terminate()
}

// reporter returns the test that a failure is reported to. After a stall that test has
// ended, and failing it again would panic, so reporter never returns.
func (r *Replica) reporter() *testing.T {
	if r.stalled.Load() {
		select {}
	}
	return r.t
}

// awaitStandby waits until the replica campaigns, or else until it has exited.
func (r *Replica) awaitStandby() {
	r.t.Helper()
	select {
	case <-r.elector.campaigning:
	case <-r.exited:
	case <-time.After(startLimit):
		if status := r.Status(); r.elector.leading() {
			r.reporter().Fatal("Win: the replica already holds the Lease")
		} else if !r.isStopping() {
			r.reporter().Fatalf("the replica has not joined the election after %v. Its phase is %s: %v", startLimit, status.Phase, status.Unready)
		}
	}
	if synctest.Wait(); r.isStopping() {
		r.checkExit()
	}
}

func (r *Replica) isStopping() bool {
	phase := names.Phase(r.Status().Phase)
	return phase == names.PhaseStopping || phase == names.PhaseStopped
}

func (r *Replica) hasExited() bool { return r.result.Load() != nil }

// checkGroups is called before a step that ends the replica. The Runner only logs a
// failed setup, so a test could pass although the group's loops never ran.
func (r *Replica) checkGroups() {
	r.t.Helper()
	synctest.Wait()
	for _, group := range r.Status().Groups {
		if group.State == "failed" {
			r.reporter().Errorf("group %q is not running: %v. If the test expects that, remove the group with StopGroup", group.Name, group.Reason)
		}
	}
}

// checkExit waits for the Runner to return, and ends the test after a hang or a leak.
func (r *Replica) checkExit() {
	r.t.Helper()
	if <-r.exited; r.checked {
		return
	}
	r.checked = true
	synctest.Wait()

	var stuck []string
	for _, err := range r.exitErrors() {
		if hang, ok := errors.AsType[*lifecycle.StuckError](err); ok {
			stuck = append(stuck, hang.Names...)
		}
	}
	if len(stuck) > 0 {
		r.reportedStacks.Store(true)
		r.reporter().Fatalf("hang: %q did not return in time after being asked to stop. A loop must return when its context ends:%s",
			stuck, goroutinesOf(r.id).filter(func(g goroutine) bool { return slices.Contains(stuck, g.name) }))
	}
	if len(r.Status().Goroutines) > 0 {
		// The Runner does not wait long for a cache, and does not count that as a failure.
		time.Sleep(maxReflectorBackoff)
		synctest.Wait()
	}
	r.failOnLeak(goroutinesOf(r.id).filter(func(g goroutine) bool { return g.name != "" }))
}

func (r *Replica) failOnLeak(leaked goroutines) {
	r.t.Helper()
	if len(leaked) > 0 && !r.reportedStacks.Swap(true) {
		r.reporter().Fatalf("leak: goroutines started by %q are still running after it has stopped. Wait for them before returning, or start them with lifecycle.Go:%s",
			leaked.names(), leaked)
	}
}

// exitErrors returns the errors that the Runner has joined into its result.
func (r *Replica) exitErrors() []error {
	if err := r.result.Load(); err != nil {
		if joined, ok := (*err).(interface{ Unwrap() []error }); ok {
			return slices.Clone(joined.Unwrap())
		}
	}
	return nil
}

// exitFailure leaves out the loss, which the test asked for, and a hang, which checkExit
// reports.
func (r *Replica) exitFailure() error {
	return errors.Join(slices.DeleteFunc(r.exitErrors(), func(err error) bool {
		_, hang := errors.AsType[*lifecycle.StuckError](err)
		return hang || errors.Is(err, errLost)
	})...)
}

// describeUnreportedExit is for a test that never finishes. It may be waiting for a loop
// that has failed.
func (r *Replica) describeUnreportedExit() string {
	if err := r.exitFailure(); err != nil && !r.reportedFailure.Swap(true) {
		return fmt.Sprint("\nthe replica failed: ", err)
	}
	return ""
}
