package retry

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestPausesDoubleUpToALimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var pauses []int64
		last := time.Now()
		err := Until(t.Context(), func() error {
			pauses, last = append(pauses, time.Since(last).Milliseconds()), time.Now()
			if len(pauses) < 11 {
				return io.EOF
			}
			return nil
		})
		if want := []int64{0, 50, 100, 200, 400, 800, 1600, 3200, 6400, 10000, 10000}; err != nil || !slices.Equal(pauses, want) {
			t.Errorf("got %v after the pauses %v, want nil after %v", err, pauses, want)
		}
	})
}

func TestInterruptionNamesTheFailureWithoutBeingIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		err := Until(ctx, func() error { return io.EOF })
		if !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, io.EOF) || !strings.Contains(err.Error(), "EOF") {
			t.Errorf("got %v, want the context's error with the text of the failure", err)
		}
	})
}
