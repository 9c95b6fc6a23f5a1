package scope

import "context"

type releaseKey struct{}

// WithStopBeforeRelease makes [StopBeforeRelease] call mark.
func WithStopBeforeRelease(ctx context.Context, mark func(context.Context) context.Context) context.Context {
	return context.WithValue(ctx, releaseKey{}, mark)
}

// StopBeforeRelease is for a background loop that may act as the leader. When a
// leader shuts down, the returned context ends together with those of the write
// loops, and the Runner keeps the lease until the goroutine that ctx came from has
// returned. Outside a Runner, StopBeforeRelease returns ctx.
func StopBeforeRelease(ctx context.Context) context.Context {
	if mark, ok := ctx.Value(releaseKey{}).(func(context.Context) context.Context); ok {
		return mark(ctx)
	}
	return ctx
}
