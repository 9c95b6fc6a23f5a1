package lifecycle

import (
	"context"
	"errors"
	"fmt"

	"github.com/stepdown/stepdown/internal/names"
)

type goroutineKey struct{}

func goroutineFrom(ctx context.Context) (*goroutine, bool) {
	g, ok := ctx.Value(goroutineKey{}).(*goroutine)
	return g, ok
}

// Go starts run as a child of the goroutine that was given ctx, under the name
// "parent/name". The child belongs to its parent's stage, may outlive its
// parent, and is held to the same rules. If the stage is already stopping, run
// is not called.
//
// The channel is closed once the child has been collected. Go panics if ctx
// does not come from a [Runner], if name is empty or if run is nil.
func Go(ctx context.Context, name string, run func(context.Context) error) (done <-chan struct{}) {
	parent, ok := goroutineFrom(ctx)
	if !ok {
		panic("lifecycle.Go: pass a context that a Runner gave to one of its goroutines")
	}
	child := spec{name, parent.role, readyAtOnce(run)}
	if err := child.validate(); err != nil {
		panic(fmt.Sprintf("lifecycle.Go: cannot start %q: %v", name, err))
	}
	child.name = parent.name + "/" + name
	if child.role == names.RoleInit {
		child.role = names.RoleWrite
	}
	parent.isParent.Store(true)
	return parent.stage.launch(ctx, child).done
}

// Task marks run as one-shot work: it may return nil without being asked to
// stop. Pass the result, as it is, to [Go], [Runner.Lead] or [Runner.Background].
func Task(run func(context.Context) error) func(context.Context) error {
	if run == nil {
		return nil
	}
	return func(ctx context.Context) error {
		if err := run(ctx); err != nil {
			return err
		}
		return errFinished
	}
}

// Finishing returns the context for work that should survive the request to
// stop: the item in hand, a final status, a response half sent. It has the
// values of ctx, and ends shortly before the shutdown timeout. For a write loop
// it also ends the moment that the lease is lost.
//
// If ctx does not come from a [Runner], it is returned as it is.
func Finishing(ctx context.Context) context.Context {
	g, ok := goroutineFrom(ctx)
	if !ok {
		return ctx
	}
	return finishingContext{g.stage.finishing, ctx}
}

type finishingContext struct {
	context.Context
	values context.Context
}

// Value asks the embedded context first, which is how package context finds the
// cancellation that goes with Done.
func (c finishingContext) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.values.Value(key)
}

// Leading answers "may I still act?" for the write loop that was given ctx, even
// after ctx has ended. Ask just before a side effect that no guard covers, such
// as a call to a cloud API: a nil error means yes.
//
// identity is that of the loop's term. It is empty without an election.
func Leading(ctx context.Context) (identity string, err error) {
	g, ok := goroutineFrom(ctx)
	if !ok || g.stage.term == nil {
		return "", errors.New("not leading: the context does not come from a write loop")
	}
	s := g.stage
	switch err = s.term.Err(); {
	case err != nil:
	case isClosed(s.collected):
		err = errors.New("not leading: the write loops have stopped")
	case s.runner.deadline.final.Err() != nil:
		err = errors.New("not leading: the shutdown has timed out")
	case !s.open.Load():
		err = errors.New("not leading yet: the caches are catching up")
	}
	return s.term.Identity(), err
}
