package election

import "time"

// Timings are the two durations that safety depends on.
type Timings struct {
	// LeaseDuration is how long a standby waits after the last renewal it saw.
	LeaseDuration time.Duration
	// RenewDeadline is how long a leader may write after it sent a renewal that
	// succeeded. It is shorter than LeaseDuration.
	RenewDeadline time.Duration
}

// Margin is the least time between a leader's last write and a takeover.
func (t Timings) Margin() time.Duration { return t.LeaseDuration - t.RenewDeadline }

// deadlineSlack is the time between a write's deadline and the earliest takeover. It
// covers the write's way to the server, where its time begins to run, the drift of the
// clocks, and a write that lands just after its deadline.
func (t Timings) deadlineSlack() time.Duration { return min(t.Margin()/2, 2*time.Second) }

// RecordedDuration is the lease duration as the lock stores it.
func (t Timings) RecordedDuration() time.Duration { return wholeSeconds(t.LeaseDuration) }

// wholeSeconds rounds up, because rounding down would let standbys take over early.
func wholeSeconds(d time.Duration) time.Duration { return (d + time.Second - 1).Truncate(time.Second) }
