package pacing

import (
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// A backoff counts failures in a row, and doubles the pause after each.
type backoff struct {
	first, limit time.Duration

	failures int
	steps    wait.Backoff
}

// fail counts a failure, and returns the pause that should follow it.
func (b *backoff) fail() time.Duration {
	if b.failures++; b.failures == 1 {
		b.steps = wait.Backoff{Duration: min(b.first, b.limit), Factor: 2, Cap: b.limit, Steps: math.MaxInt}
	}
	return b.steps.Step()
}

func (b *backoff) reset() { b.failures = 0 }
