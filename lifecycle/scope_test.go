package lifecycle_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lifecycle"
)

func TestGoroutinesKnowWhetherThereIsAnElection(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		for r, want := range map[*lifecycle.Runner]bool{w.Runner: true, lifecycle.New(lifecycle.Options{}): false} {
			r.Background("loop", func(ctx context.Context) error {
				if got := scope.HasElection(ctx); got != want {
					t.Errorf("HasElection is %v, want %v", got, want)
				}
				r.Stop("done")
				return nil
			})
			must(t, r.Run(w.ctx))
		}
	})
}

func TestShutdownDiffersFromTheCallersOwnCancellation(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		check := func(what string, ctx context.Context, want bool) {
			<-ctx.Done()
			if got := scope.CancelledByShutdown(ctx, scope.NoRunner{}); got != want {
				t.Errorf("%s: CancelledByShutdown is %v, want %v", what, got, want)
			}
		}
		w.Lead("loop", func(ctx context.Context) error {
			lifecycle.Go(context.WithoutCancel(ctx), "child", func(ctx context.Context) error {
				check("a detached child", ctx, true)
				return nil
			})
			short, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			long, cancel := context.WithTimeout(ctx, time.Hour)
			defer cancel()

			check("the caller's deadline", short, false)
			check("a deadline that was not reached", long, true)
			check("the loop's context", ctx, true)
			check("the finishing context", lifecycle.Finishing(ctx), true)
			if cause := context.Cause(ctx); !errors.Is(cause, context.Canceled) {
				t.Errorf("the cause is %v, want it to wrap context.Canceled", cause)
			}
			return nil
		})
		w.run()
		w.pass(time.Minute)
		w.stop()
		w.ends()
	})
}
