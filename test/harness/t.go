package harness

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
)

// T is the part of [testing.T] that a scenario needs. The benchmark runs
// scenarios too, and gets its T from [Run].
type T interface {
	Helper()
	Context() context.Context
	Cleanup(func())
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
}

// Run calls f as go test would call a test, and returns its failures. What f logs
// is dropped.
func Run(ctx context.Context, f func(T)) error {
	ctx, cancel := context.WithCancel(ctx)
	t := &standalone{ctx: ctx}
	// Each call has a goroutine of its own, which Fatalf can end.
	call := func(step func()) {
		var running sync.WaitGroup
		running.Go(step)
		running.Wait()
	}
	call(func() { f(t) })
	cancel()
	for _, cleanup := range slices.Backward(t.cleanups) {
		call(cleanup)
	}
	return errors.Join(t.failures...)
}

type standalone struct {
	ctx context.Context

	mu       sync.Mutex
	cleanups []func()
	failures []error
}

func (*standalone) Helper()                    {}
func (*standalone) Logf(string, ...any)        {}
func (t *standalone) Context() context.Context { return t.ctx }

func (t *standalone) Cleanup(f func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cleanups = append(t.cleanups, f)
}

func (t *standalone) Errorf(format string, args ...any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.failures = append(t.failures, fmt.Errorf(format, args...))
}

func (t *standalone) Fatalf(format string, args ...any) {
	t.Errorf(format, args...)
	runtime.Goexit()
}

func (t *standalone) Failed() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.failures) > 0
}
