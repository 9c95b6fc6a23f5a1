// Package scope is what the library's public packages tell each other. A
// lifecycle.Runner puts a [Runner] into the context of each of its goroutines, and a
// [Group] too if the goroutine belongs to one. Going through the context keeps these
// exchanges out of the public API, and lets them pass through an Elector or a Cache
// that wraps ours.
package scope

import (
	"context"
	"errors"
	"time"

	"github.com/stepdown/stepdown/internal/handover"
)

// A Runner is what other packages can ask of a lifecycle.Runner, and tell it.
type Runner interface {
	// HasElection reports whether another replica may have been writing. It is false if
	// the election is off or only simulated, and caches then accept fake clients.
	HasElection() bool

	// IsStopping reports whether the Runner has begun to stop its goroutines.
	IsStopping() bool

	// Won is called by a campaign that has won, before it returns.
	Won(Notice)

	// TermNumber counts the terms of this process. A term has its number from before its
	// catch-up begins. It is zero on a standby.
	TermNumber() int

	// CutOff records that some work of the present term was interrupted, or cannot be
	// seen, and so may go on somewhere. If the term ends within a lease duration, the
	// Lease is left to expire, and the log names the work.
	CutOff(work string)

	// ReleaseLast records that the program may have work that the Runner does not
	// collect. The release is then the last thing that the Runner does.
	ReleaseLast(reason string)

	// ExitAfterLoss shortens the time for the shutdown that follows a lost Lease.
	ExitAfterLoss(limit time.Duration)

	// HasStray reports whether a goroutine still runs that the write loop of ctx has started
	// with a plain go statement. Its time grows with the number of goroutines.
	HasStray(ctx context.Context) bool

	// StrayOfWork describes such a goroutine that was started within lifecycle.Track, or
	// returns "". It is for a write loop that is still running, and has no item in progress.
	StrayOfWork(ctx context.Context) string

	// StopBeforeRelease is for a background loop that may act as the leader. When a
	// leader shuts down, the returned context ends together with those of the write
	// loops, and the Runner keeps the Lease until the goroutine that ctx came from has
	// returned.
	StopBeforeRelease(ctx context.Context) context.Context

	// CacheProblems is where caches report. It is never nil.
	CacheProblems() *CacheProblems

	// Terms is nil if the election is off.
	Terms() *handover.History
}

// A Notice is what package lease tells the Runner about a term that it has won.
type Notice struct {
	handover.Predecessor

	// RecordEvent records an Event on the Lease in the background. It may be nil.
	RecordEvent func(message string)

	// Account may be nil.
	Account Account
}

// An Account counts the work of one term until that work is known to have ended. The
// guard enters writes in it, and the Runner everything else.
type Account interface {
	// Begin enters a side effect that is about to start, or says why it may not. end
	// must be called once. cutOff says that the work was interrupted, and may go on.
	Begin(name string) (end func(cutOff bool), err error)

	// CutOff enters work that was not begun here, and has been interrupted.
	CutOff(name string)

	// BeginDrain is called when the write loops are asked to stop.
	BeginDrain()

	// HasUncountedWork closes the guard ahead of the release, and keeps the release from
	// telling the successor that all work has ended.
	HasUncountedWork()
}

type runnerKey struct{}

// With marks ctx as belonging to r.
func With(ctx context.Context, r Runner) context.Context {
	return context.WithValue(ctx, runnerKey{}, r)
}

// From returns the Runner that ctx belongs to, or else a [NoRunner].
func From(ctx context.Context) Runner {
	if r, ok := ctx.Value(runnerKey{}).(Runner); ok {
		return r
	}
	return NoRunner{}
}

// NoRunner is a Runner that has no election, never stops, and forgets what it is told.
// A test embeds it, and overrides what it needs.
type NoRunner struct{}

func (NoRunner) HasElection() bool                                     { return false }
func (NoRunner) IsStopping() bool                                      { return false }
func (NoRunner) Won(Notice)                                            {}
func (NoRunner) TermNumber() int                                       { return 0 }
func (NoRunner) HasStray(context.Context) bool                         { return false }
func (NoRunner) StrayOfWork(context.Context) string                    { return "" }
func (NoRunner) ExitAfterLoss(time.Duration)                           {}
func (NoRunner) CutOff(string)                                         {}
func (NoRunner) ReleaseLast(string)                                    {}
func (NoRunner) StopBeforeRelease(ctx context.Context) context.Context { return ctx }
func (NoRunner) CacheProblems() *CacheProblems                         { return &CacheProblems{} }
func (NoRunner) Terms() *handover.History                              { return nil }

// HasElection is short for From(ctx).HasElection().
func HasElection(ctx context.Context) bool { return From(ctx).HasElection() }

// StopBeforeRelease is short for From(ctx).StopBeforeRelease(ctx).
func StopBeforeRelease(ctx context.Context) context.Context { return From(ctx).StopBeforeRelease(ctx) }

type shutdownError struct{ error }

func (e shutdownError) Unwrap() error { return e.error }

// ShutdownCause returns the cause with which a Runner cancels the contexts of its
// goroutines. It has the text of err and wraps it, because net/http returns a
// context's cause as the error of a request.
func ShutdownCause(err error) error { return shutdownError{err} }

// CancelledByShutdown reports whether ctx ended because r stopped the goroutine that it
// came from: at a shutdown, at the end of a term, or with its group. It returns false if
// ctx has not ended, or if the caller's own cancellation or deadline ended it first.
//
// Many programs pass the stop on through a channel or a context of their own, which
// loses the cause. So once a stop has begun, any cancellation counts, but a deadline is
// still the caller's own.
func CancelledByShutdown(ctx context.Context, r Runner) bool {
	if _, ok := errors.AsType[shutdownError](context.Cause(ctx)); ok {
		return true
	}
	return errors.Is(ctx.Err(), context.Canceled) && (r.IsStopping() || GroupOf(ctx).IsStopping())
}
