package lifecycle

import (
	"context"
	"fmt"

	"github.com/stepdown/stepdown/internal/names"
)

type goroutineKey struct{}

func goroutineFrom(ctx context.Context) (*goroutine, bool) {
	g, ok := ctx.Value(goroutineKey{}).(*goroutine)
	return g, ok
}

// Go starts run in a new goroutine named "parent/name", where parent is the
// goroutine that received ctx. If a goroutine of that name is running, a number is
// added, as in "parent/name#2". The child stops with its parent's stage, and may
// outlive the parent itself. As for any named goroutine, an error, a panic or an
// early return begins a shutdown. If the stage is already stopping, Go does not
// call run.
//
// The returned channel is closed when the child has been collected. Go panics if
// ctx does not come from a [Runner], if name is empty, or if run is nil.
func Go(ctx context.Context, name string, run func(context.Context) error) (done <-chan struct{}) {
	parent, ok := goroutineFrom(ctx)
	if !ok {
		panic("lifecycle.Go: pass a context that a Runner gave to one of its goroutines")
	}
	child := spec{name, parent.role, readyImmediately(run)}
	if err := child.validate(); err != nil {
		panic(fmt.Sprintf("lifecycle.Go: cannot start %q: %v", name, err))
	}
	child.name = parent.name + "/" + name
	if child.role == names.RoleInit {
		child.role = names.RoleWrite
	}
	return parent.stage.launch(ctx, child).done
}

// Task marks run as one-shot work, which may return nil without being asked to
// stop. Pass the result directly to [Go], [Runner.Lead] or [Runner.Background],
// without wrapping it.
func Task(run func(context.Context) error) func(context.Context) error {
	if run == nil {
		return nil
	}
	return func(ctx context.Context) error {
		if err := run(ctx); err != nil {
			return err
		}
		return errTaskDone
	}
}

// Finishing returns a context for work that should be completed after a goroutine
// has been asked to stop, such as the current queue item, a final status update,
// or a half-sent response. It has the values of ctx, and ends shortly before the
// shutdown timeout. In a write loop, it also ends as soon as the lease is lost.
//
// If ctx does not come from a [Runner], Finishing returns it unchanged.
func Finishing(ctx context.Context) context.Context {
	g, ok := goroutineFrom(ctx)
	if !ok {
		return ctx
	}
	return finishingContext{g.stage.finishing, ctx}
}

// A finishingContext takes its cancellation from one context and its values from
// another.
type finishingContext struct {
	context.Context
	values context.Context
}

// Value asks the embedded context first. Package context uses Value to find a
// context's cancellation cause, which must be the one that belongs to Done.
func (c finishingContext) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.values.Value(key)
}
