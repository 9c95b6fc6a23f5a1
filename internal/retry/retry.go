// Package retry paces attempts at something that is expected to work sooner or later.
//
// It is the library's one backoff. Only the election paces itself differently,
// because it has a deadline to meet.
package retry

import (
	"context"
	"fmt"
	"time"

	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	// FirstPause is short, because most failures are over in a moment.
	FirstPause = 50 * time.Millisecond
	// LongestPause is how late the end of a lasting failure can be noticed.
	LongestPause = 10 * time.Second
)

// A Backoff gives pauses that double from FirstPause to LongestPause. The zero
// value is at the start.
type Backoff struct{ last time.Duration }

// Next returns the next pause.
func (b *Backoff) Next() time.Duration {
	b.last = min(max(2*b.last, FirstPause), LongestPause)
	return b.last
}

// Wait sleeps for the next pause. It returns false if ctx has ended.
func (b *Backoff) Wait(ctx context.Context) bool { return sleep.For(ctx, b.Next()) }

// Until calls try until it returns nil. If ctx ends first, the error is that of
// [Interrupted], with the last failure.
func Until(ctx context.Context, try func() error) error {
	var backoff Backoff
	for {
		err := try()
		if err == nil {
			return nil
		}
		if !backoff.Wait(ctx) {
			return Interrupted(ctx, err)
		}
	}
}

// Interrupted returns the error of ctx, together with what was being waited for.
// The latter is kept as text only, so that a stop is not taken for a failure.
func Interrupted(ctx context.Context, waitingFor error) error {
	if waitingFor == nil {
		return ctx.Err()
	}
	return fmt.Errorf("%s: %w", waitingFor.Error(), ctx.Err())
}
