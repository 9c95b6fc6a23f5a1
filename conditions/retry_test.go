package conditions

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

// script returns work that gives each result in turn, and the last for ever.
func script(attempts *int, results ...error) func(context.Context) error {
	return func(context.Context) error {
		*attempts++
		return results[min(*attempts, len(results))-1]
	}
}

func TestRetry(t *testing.T) {
	const ms = time.Millisecond
	for name, tc := range map[string]struct {
		results   []error
		stopAfter time.Duration
		attempts  int
		took      time.Duration // before jitter
	}{
		"success":            {[]error{nil}, time.Hour, 1, 0},
		"recovery":           {[]error{errBusy, errBusy, nil}, time.Hour, 3, 30 * ms},
		"permanent":          {[]error{errBusy, errBroken}, time.Hour, 2, 10 * ms},
		"bounded":            {[]error{errBusy}, time.Hour, 11, 10230 * ms},
		"refused":            {[]error{errors.Join(errBusy, errRefused)}, time.Hour, 1, 0},
		"stopped in a pause": {[]error{errBusy}, time.Second, 7, time.Second},
		"stopped already":    {[]error{errBusy}, 0, 1, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				stop, cancel := context.WithTimeout(t.Context(), tc.stopAfter)
				defer cancel()
				attempts, began := 0, time.Now()
				err := Retry(stop, script(&attempts, tc.results...))
				if want := tc.results[len(tc.results)-1]; !errors.Is(err, want) || attempts != tc.attempts {
					t.Errorf("got %v after %d attempts, want %v after %d", err, attempts, want, tc.attempts)
				}
				if took := time.Since(began); took < tc.took || took > tc.took+tc.took/10 {
					t.Errorf("took %v, want %v and up to a tenth more", took, tc.took)
				}
			})
		})
	}
}

func TestRetryThroughAStepDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var inHand, final int
		runner := lifecycle.New(lifecycle.Options{})
		runner.Lead("loop", func(stop context.Context) error {
			_ = Retry(stop, func(ctx context.Context) error {
				inHand++
				runner.Stop("test")
				<-stop.Done()
				if ctx.Err() != nil {
					t.Error("the attempt in progress was cancelled")
				}
				return errBusy
			})
			return Retry(lifecycle.Finishing(stop), script(&final, errBusy, errBusy, nil))
		})
		if err := runner.Run(t.Context()); err != nil || inHand != 1 || final != 3 {
			t.Errorf("got %v, with %d attempts at the item and %d at the final write, want nil, 1 and 3", err, inHand, final)
		}
	})
}

func TestAnAttemptKeepsTheCallersDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tracker Tracker
		slow := func(ctx context.Context) error {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-time.After(time.Hour):
				return nil
			}
		}
		runner := lifecycle.New(lifecycle.Options{})
		runner.Lead("loop", func(ctx context.Context) error {
			defer runner.Stop("done")
			do := func(ctx context.Context, work func(context.Context) error) error { return tracker.Do(ctx, "key", work) }
			for _, call := range []func(context.Context, func(context.Context) error) error{Retry, do, do} {
				ctx, cancel := context.WithTimeout(ctx, degradeAfter)
				began, err := time.Now(), call(ctx, slow)
				cancel()
				if took := time.Since(began); !errors.Is(err, context.DeadlineExceeded) || took != degradeAfter {
					t.Errorf("got %v after %v, want the deadline's error after %v", err, took, degradeAfter)
				}
			}
			return nil
		})
		if err := runner.Run(t.Context()); err != nil {
			t.Error(err)
		}
		if tracker.failed["key"] == "" {
			t.Error("work that always misses its deadline did not degrade")
		}
	})
}
