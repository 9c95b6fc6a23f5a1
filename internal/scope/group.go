package scope

import "context"

// A Group is what other packages can ask of one run of a lifecycle group.
type Group interface {
	// Name is empty outside a group.
	Name() string

	// BeginWrite keeps the group from counting as stopped until settled is called,
	// which must happen exactly once.
	BeginWrite() (settled func())

	// Defer has cleanup called when the group's goroutines have returned, and before the
	// group counts as stopped. If that time has passed, it calls cleanup at once.
	Defer(cleanup func())

	// IsStopping reports whether the group has been asked to stop.
	IsStopping() bool

	// Restart stops the group, and sets it up afresh. It does not wait.
	Restart(reason error)
	// SetUpEachTerm is for a group whose write loops can start only once. The Runner
	// stops the group after a term, and runs its setup again. It calls idle when the
	// group has stopped because of its condition, or has been removed.
	SetUpEachTerm(idle func())
}

type groupKey struct{}

// WithGroup marks ctx as belonging to g.
func WithGroup(ctx context.Context, g Group) context.Context {
	return context.WithValue(ctx, groupKey{}, g)
}

// GroupOf returns the group that ctx belongs to. Outside a group, it returns one
// that does nothing and never stops.
func GroupOf(ctx context.Context) Group {
	if g, ok := ctx.Value(groupKey{}).(Group); ok {
		return g
	}
	return noGroup{}
}

type noGroup struct{}

func (noGroup) Name() string         { return "" }
func (noGroup) BeginWrite() func()   { return func() {} }
func (noGroup) Defer(func())         {}
func (noGroup) IsStopping() bool     { return false }
func (noGroup) Restart(error)        {}
func (noGroup) SetUpEachTerm(func()) {}
