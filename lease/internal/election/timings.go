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

// RecordedDuration is the lease duration as the lock stores it, in whole seconds.
// It is rounded up, because rounding down would let standbys take over early.
func (t Timings) RecordedDuration() time.Duration {
	return (t.LeaseDuration + time.Second - 1).Truncate(time.Second)
}
