package lifecycle

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/stepdown/stepdown/internal/scope"
)

// reserveOf returns the last part of a shutdown timeout, which is kept for the steps that
// follow the write loops.
func reserveOf(timeout time.Duration) time.Duration { return min(5*time.Second, timeout/10) }

// These are the causes with which the Runner ends its goroutines' contexts.
var (
	errStopped   = scope.ShutdownCause(context.Canceled)
	errOutOfTime = scope.ShutdownCause(errors.New("the shutdown is running out of time"))
)

// A deadline divides the shutdown timeout among the stages. Its four contexts end
// one after another shortly before the timeout, so a stage that uses all of its
// time still leaves some for the stages that stop after it. The contexts carry no
// values.
type deadline struct {
	writers, background, servers, final context.Context

	mu       sync.Mutex
	at       time.Time // zero until shutdown begins
	reserved time.Duration
	cutoffs  []*cutoff
	expired  bool
}

// A cutoff is the moment at which one of a deadline's contexts ends.
type cutoff struct {
	reserveLeft float64 // the fraction of the reserve that remains at the cutoff
	cancel      func()
	timer       *time.Timer
}

// newDeadline returns a deadline that has not been set. If within is not nil, each
// context also ends with its counterpart there.
func newDeadline(within *deadline) *deadline {
	if within == nil {
		never := context.Background()
		within = &deadline{writers: never, background: never, servers: never, final: never}
	}
	d := &deadline{}
	d.writers, d.background = d.addCutoff(within.writers, 1), d.addCutoff(within.background, 0.5)
	d.servers, d.final = d.addCutoff(within.servers, 0.25), d.addCutoff(within.final, 0)
	return d
}

func (d *deadline) addCutoff(parent context.Context, reserveLeft float64) context.Context {
	ctx, cancel := context.WithCancelCause(parent)
	d.cutoffs = append(d.cutoffs, &cutoff{reserveLeft: reserveLeft, cancel: func() { cancel(errOutOfTime) }})
	return ctx
}

// limitTo sets the deadline to timeout from now, unless it is already earlier.
func (d *deadline) limitTo(timeout time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	at := time.Now().Add(timeout)
	if d.expired || !d.at.IsZero() && d.at.Before(at) {
		return
	}
	d.at, d.reserved = at, reserveOf(timeout)
	for _, c := range d.cutoffs {
		if c.timer != nil {
			c.timer.Stop()
		}
		c.timer = time.AfterFunc(timeout-time.Duration(float64(d.reserved)*c.reserveLeft), c.cancel)
	}
}

// reserve is the time that is left when the write loops' context ends.
func (d *deadline) reserve() time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.reserved
}

// expire ends every context immediately and stops the timers.
func (d *deadline) expire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.expired = true
	for _, c := range d.cutoffs {
		if c.timer != nil {
			c.timer.Stop()
		}
		c.cancel()
	}
}

// overdue returns how long ago the deadline passed. It returns zero unless a
// shutdown is in progress.
func (d *deadline) overdue() time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.expired || d.at.IsZero() {
		return 0
	}
	return max(0, time.Since(d.at))
}
