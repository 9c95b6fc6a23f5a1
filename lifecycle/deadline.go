package lifecycle

import (
	"context"
	"errors"
	"sync"
	"time"
)

// maxReserve is the most of the timeout that is kept back from the write loops.
const maxReserve = 5 * time.Second

var errOutOfTime = errors.New("the shutdown is running out of time")

// A deadline shares out one timeout. Its contexts end one after another near
// the end, so that a stage that uses all of its time leaves some for the rest.
// They carry no values.
type deadline struct {
	writers, background, servers, final context.Context

	mu      sync.Mutex
	at      time.Time // zero until shutdown begins
	marks   []*mark
	expired bool
}

type mark struct {
	left  float64 // the share of the reserve that is left at the mark
	reach func()
	timer *time.Timer
}

func newDeadline() *deadline {
	d := &deadline{}
	d.writers, d.background, d.servers, d.final = d.mark(1), d.mark(0.5), d.mark(0.25), d.mark(0)
	return d
}

func (d *deadline) mark(left float64) context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	d.marks = append(d.marks, &mark{left: left, reach: func() { cancel(errOutOfTime) }})
	return ctx
}

// tighten moves the deadline to timeout from now, unless it is already sooner.
func (d *deadline) tighten(timeout time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	at := time.Now().Add(timeout)
	if d.expired || !d.at.IsZero() && d.at.Before(at) {
		return
	}
	d.at = at
	reserve := min(maxReserve, timeout/10)
	for _, m := range d.marks {
		if m.timer != nil {
			m.timer.Stop()
		}
		m.timer = time.AfterFunc(timeout-time.Duration(float64(reserve)*m.left), m.reach)
	}
}

// expire ends every context now, and leaves no timer behind.
func (d *deadline) expire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.expired = true
	for _, m := range d.marks {
		if m.timer != nil {
			m.timer.Stop()
		}
		m.reach()
	}
}

// overdue is how far past the deadline a shutdown that is still going has run.
func (d *deadline) overdue() time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.expired || d.at.IsZero() {
		return 0
	}
	return max(0, time.Since(d.at))
}
