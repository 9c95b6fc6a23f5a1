package stepdowntest

import (
	"context"
	"fmt"
	"runtime/pprof"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

// stallLimit is how much real time a test may take. It is a variable for our own tests.
var stallLimit = 30 * time.Second

// Run calls test in a new [synctest] bubble, with a Replica that has not started. Do not
// call Run inside synctest.Test. opts must have no Elector, because the Replica has its
// own. When test returns, Run terminates the Replica if it is still running.
//
// A goroutine that never returns would make synctest panic, and end the whole test
// binary. Run fails only this test instead, and prints the goroutine's name and stack.
//
// A goroutine that spins, or waits for a mutex or for real I/O, stops the fake clock. Run
// reports that after 30 seconds of real time, unless the tests run with -timeout=0, as
// they should under a debugger. It cannot stop such a test. If the test goes on later and
// calls t.Error or t.Fatal itself, package testing panics, which ends the test binary.
func Run(t *testing.T, opts lifecycle.Options, test func(t *testing.T, r *Replica)) {
	t.Helper()
	if opts.Elector != nil {
		t.Fatal("stepdowntest.Run: the options have an Elector, but the Replica runs its own election: leave that field nil")
	}
	var stalled <-chan time.Time
	if hasTimeout(t) {
		stalled = time.After(stallLimit)
	}

	// The bubble has a goroutine of its own, so that this one can give up on it.
	r, ended := newReplica(opts), make(chan error, 1)
	go func() {
		defer func() { ended <- deadlockIn(recover()) }()
		synctest.Test(t, func(t *testing.T) {
			t.Helper()
			ctx := pprof.WithLabels(context.Background(), pprof.Labels(testLabel, r.id))
			pprof.SetGoroutineLabels(ctx)
			r.enterBubble(ctx, t)
			defer r.finish()
			test(t, r)
		})
	}()

	select {
	case deadlock := <-ended:
		if deadlock != nil && !r.reportedStacks.Load() {
			t.Errorf("the test cannot finish, because these goroutines are blocked for good (%v):%s%s",
				deadlock, goroutinesOf(r.id), r.describeUnreportedExit())
		}
	case <-stalled:
		r.stalled.Store(true)
		t.Errorf("the test is still running after %v of real time. A goroutine that spins, or waits for a mutex, for I/O or for a channel "+
			"made outside the test, stops the fake clock. Or the test is waiting for something that never happens:%s%s",
			stallLimit, goroutinesOf(r.id), r.describeUnreportedExit())
	}
	if t.Failed() {
		t.FailNow() // as synctest.Test does
	}
}

// hasTimeout reports whether the test binary has a timeout. It ends the test if t is that
// of a bubble, where Deadline panics.
func hasTimeout(t *testing.T) bool {
	t.Helper()
	defer func() {
		if recover() != nil {
			t.Fatal("stepdowntest.Run makes its own bubble: call it instead of synctest.Test, and not inside it")
		}
	}()
	_, ok := t.Deadline()
	return ok
}

// deadlockIn returns the error with which synctest panics if goroutines remain in a
// bubble. That error has no exported type. Any other panic goes on.
func deadlockIn(panicked any) error {
	if panicked == nil {
		return nil
	}
	if err, ok := panicked.(error); ok && strings.HasPrefix(err.Error(), "deadlock") {
		return err
	}
	panic(fmt.Sprint("stepdowntest.Run: ", panicked))
}
