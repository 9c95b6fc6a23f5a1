package tap

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/stepdown/stepdown/internal/retry"
)

// probeInterval is the time between retries while nothing succeeds, however many requests
// are waiting. Two of them fit into the two seconds in which informers are to resume.
const probeInterval = 900 * time.Millisecond

// A streak is the failures of one request since its last success. The zero value has none.
type streak struct {
	err       error // the latest
	count     int
	first     time.Time
	backoff   retry.Backoff
	notBefore time.Time
}

func (s *streak) add(err error) {
	if s.count == 0 {
		s.first = time.Now()
	}
	s.err, s.count = err, s.count+1
	// Somebody has to repair a refusal, so there is no point in asking every second.
	pause, a := s.backoff.Next(), AnswerOf(err)
	if !a.isRefusal() {
		pause = min(pause, probeInterval)
	}
	s.notBefore = time.Now().Add(max(pause, a.retryAfter))
}

// A probe makes all failing requests to one server share their retries.
//
// While nothing succeeds, it lets one request through in each probe interval. Each
// success lets two more through, so when the server is back the queue empties in a few
// round trips, and a server that is still struggling gets no more than it can answer.
//
// Some requests may fail for a reason of their own, such as an aggregated API that is
// down, and those are useless as probes. So turns go alternately to the request that began
// to fail last, which was healthy until then, and to the one that has waited longest.
type probe struct {
	mu      sync.Mutex
	waiting []*waiter
	// resting is set for one interval after a request has been let through as the probe.
	resting bool
	takeOld bool
}

type waiter struct {
	streak
	admitted chan struct{}
}

// wait returns when a request with these failures may be sent, or hurry lets it go.
func (p *probe) wait(ctx context.Context, failures streak, hurry <-chan struct{}) error {
	if failures.count == 0 {
		return nil
	}
	w := &waiter{failures, make(chan struct{})}
	defer p.update(func() { p.remove(w) })
	// The request first makes its own pause, and then joins the others.
	for paused := time.After(time.Until(failures.notBefore)); ; {
		select {
		case <-paused:
			p.update(func() { p.waiting = append(p.waiting, w) })
		case <-w.admitted:
			return nil
		case <-hurry:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (p *probe) succeeded() { p.update(func() { p.admit(); p.admit() }) }

func (p *probe) remove(w *waiter) {
	p.waiting = slices.DeleteFunc(p.waiting, func(other *waiter) bool { return other == w })
}

// update applies change, and then sends the next probe if one is due.
func (p *probe) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	if !p.resting && len(p.waiting) > 0 {
		p.admit()
		p.resting = true
		time.AfterFunc(probeInterval, func() { p.update(func() { p.resting = false }) })
	}
}

// admit lets the request go whose turn it is, if there is one.
func (p *probe) admit() {
	if len(p.waiting) == 0 {
		return
	}
	w := p.waiting[0]
	if !p.takeOld {
		w = slices.MaxFunc(p.waiting, func(a, b *waiter) int { return a.first.Compare(b.first) })
	}
	p.takeOld = !p.takeOld
	p.remove(w)
	close(w.admitted)
}
