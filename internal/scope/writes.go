package scope

import "context"

type writesKey struct{}

// WithWriteTracker makes [TrackWrite] call begin.
func WithWriteTracker(ctx context.Context, begin func() (answered func())) context.Context {
	return context.WithValue(ctx, writesKey{}, begin)
}

// TrackWrite tells the group that ctx came from, if any, that a write is in flight.
// The group does not finish stopping until answered has been called, once.
func TrackWrite(ctx context.Context) (answered func()) {
	if begin, ok := ctx.Value(writesKey{}).(func() func()); ok {
		return begin()
	}
	return func() {}
}
