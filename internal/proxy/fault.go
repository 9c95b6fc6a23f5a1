package proxy

import (
	"math"
	"slices"
	"sync"
	"time"
)

// UntilLifted is the duration of a hold that ends only when its fault is lifted.
const UntilLifted time.Duration = math.MaxInt64

// A Fault is something that goes wrong with a request. Lifting a fault ends the
// holds that it has begun.
type Fault struct {
	name string

	holdRequest, holdAnswer, holdEvents time.Duration

	dropAbandoned, throttle, resetRequest, resetAnswer bool
	once                                               bool
}

// Stall is a network that has gone silent. Requests wait, and are dropped if
// their client gives up. Open watches deliver nothing.
func Stall() Fault {
	return Fault{name: "stall", holdRequest: UntilLifted, holdEvents: UntilLifted, dropAbandoned: true}
}

// Delay holds a request for d and then passes it on, even if its client has
// given up or died in the meantime.
func Delay(d time.Duration) Fault { return Fault{name: "delay", holdRequest: d} }

// DelayAnswer passes a request on at once, and holds the answer for d.
func DelayAnswer(d time.Duration) Fault { return Fault{name: "delay answer", holdAnswer: d} }

// LoseAnswer passes a request on, and resets the stream in place of the answer.
func LoseAnswer() Fault { return Fault{name: "lose answer", resetAnswer: true} }

// Reset resets the stream without passing the request on.
func Reset() Fault { return Fault{name: "reset", resetRequest: true} }

// Throttle answers 429 with a Retry-After of one second, as priority and
// fairness does, without passing the request on.
func Throttle() Fault { return Fault{name: "429", throttle: true} }

// Lag delivers the events of watches, also of those already open, d late.
func Lag(d time.Duration) Fault { return Fault{name: "lag", holdEvents: d} }

// Once returns a fault that meets only the first matching request, and no watch
// that is already open.
func (f Fault) Once() Fault {
	f.once = true
	return f
}

// String returns the name under which the fault is recorded.
func (f Fault) String() string { return f.name }

type rule struct {
	Fault
	matches []Match
	spent   bool
	lifted  chan struct{}
}

// rules are the faults in force. The oldest that matches a request applies.
type rules struct {
	mu   sync.Mutex
	list []*rule
}

func (rs *rules) add(f Fault, matches []Match) (lift func()) {
	added := &rule{Fault: f, matches: matches, lifted: make(chan struct{})}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	rs.list = append(rs.list, added)
	return func() { rs.lift(func(r *rule) bool { return r == added }) }
}

func (rs *rules) lift(which func(*rule) bool) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	rs.list = slices.DeleteFunc(rs.list, func(r *rule) bool {
		if !which(r) {
			return false
		}
		close(r.lifted)
		return true
	})
}

// forRequest returns the rule that a new request meets, or one that does nothing.
func (rs *rules) forRequest(req Request) *rule {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, r := range rs.list {
		onlyLags := r.holdEvents > 0 && r.holdRequest == 0
		if !r.spent && !onlyLags && matchAll(req, r.matches) {
			r.spent = r.once
			return r
		}
	}
	return &rule{}
}

// forEvents returns the rule that holds back a watch's events, or one that does nothing.
func (rs *rules) forEvents(watch Request) *rule {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, r := range rs.list {
		if r.holdEvents > 0 && !r.once && matchAll(watch, r.matches) {
			return r
		}
	}
	return &rule{}
}

// hold waits until d has passed since start or the rule is lifted. It reports
// false if cancel is closed first.
func (r *rule) hold(start time.Time, d time.Duration, cancel <-chan struct{}) bool {
	if d == 0 {
		return true
	}
	timer := time.NewTimer(d - time.Since(start))
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-r.lifted:
	case <-cancel:
		return false
	}
	return true
}
