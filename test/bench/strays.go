package main

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

var bystanderCounts = []int{100, 10_000}

func straySearch(n int) measure {
	return measure{"Search for strays", "the search among " + number(float64(n)) + " goroutines", seconds}
}

// searchStrays times the step between the return of the only write loop and the release. In
// it the Runner looks through all goroutines for any that the loop has left behind.
func (b *bench) searchStrays(ctx context.Context, bystanders int) error {
	var parked, running sync.WaitGroup
	done := make(chan struct{})
	defer running.Wait()
	defer close(done)
	parked.Add(bystanders)
	for range bystanders {
		running.Go(func() { parked.Done(); <-done })
	}
	parked.Wait()

	for range b.reapings {
		var returned time.Time
		elector := &instantElector{}
		runner := lifecycle.New(lifecycle.Options{Elector: elector})
		runner.Lead("loop", func(ctx context.Context) error {
			runner.Stop("it is running")
			<-ctx.Done()
			returned = time.Now()
			return nil
		})
		if err := errors.Join(runner.Run(ctx), ctx.Err()); err != nil {
			return err
		}
		if elector.released.IsZero() {
			return errors.New("the term was not released")
		}
		b.add(straySearch(bystanders), stepdown, elector.released.Sub(returned).Seconds())
	}
	return nil
}

// An instantElector wins at once, and is its own term.
type instantElector struct{ released time.Time }

func (e *instantElector) Campaign(context.Context) (lifecycle.Term, error) { return e, nil }
func (*instantElector) Close(context.Context) error                        { return nil }
func (*instantElector) Identity() string                                   { return "bench" }
func (*instantElector) Open()                                              {}
func (*instantElector) Err() error                                         { return nil }
func (*instantElector) Lost() <-chan struct{}                              { return nil }
func (*instantElector) Grace() time.Duration                               { return 0 }
func (*instantElector) Abandon()                                           {}

func (e *instantElector) Release(context.Context) error {
	e.released = time.Now()
	return nil
}
