// Package scope carries what a lifecycle.Runner tells the library's other
// packages, and what they tell it, through the contexts of its goroutines. This
// keeps those exchanges out of the public API.
package scope

import (
	"context"
	"errors"
)

type electionKey struct{}

// WithElection marks ctx as belonging to a Runner that has an Elector.
func WithElection(ctx context.Context) context.Context {
	return context.WithValue(ctx, electionKey{}, true)
}

type noRivalsKey struct{}

// WithoutRivals is for the context of a Runner whose election is only simulated. Its
// caches then accept fake clients, as they do when the election is off.
func WithoutRivals(ctx context.Context) context.Context {
	return context.WithValue(ctx, noRivalsKey{}, true)
}

// HasElection reports whether ctx belongs to a Runner that has a real election, and so
// whether another replica may have been writing.
func HasElection(ctx context.Context) bool {
	return ctx.Value(electionKey{}) != nil && ctx.Value(noRivalsKey{}) == nil
}

type shutdownError struct{ error }

func (e shutdownError) Unwrap() error { return e.error }

// ShutdownCause returns the cause with which a Runner cancels the contexts of its
// goroutines. It has the text of err and wraps it, because net/http returns a
// context's cause as the error of a request.
func ShutdownCause(err error) error { return shutdownError{err} }

// CancelledByShutdown reports whether ctx ended because a Runner stopped the
// goroutine that it came from, at a shutdown or at the end of a term. That
// includes the end of a finishing context. It returns false if ctx has not ended,
// or if the caller's own cancellation or deadline ended it first.
func CancelledByShutdown(ctx context.Context) bool {
	_, ok := errors.AsType[shutdownError](context.Cause(ctx))
	return ok
}

type stoppingKey struct{}

// WithStopping gives the Elector that campaigns under ctx a way to ask whether the
// Runner has begun to shut down.
func WithStopping(ctx context.Context, isStopping func() bool) context.Context {
	return context.WithValue(ctx, stoppingKey{}, isStopping)
}

// Stopping returns the function from [WithStopping], or one that always says no.
func Stopping(ctx context.Context) (isStopping func() bool) {
	if isStopping, ok := ctx.Value(stoppingKey{}).(func() bool); ok {
		return isStopping
	}
	return func() bool { return false }
}
