package proxy

import (
	"bytes"
	"slices"
	"sync"
	"time"
)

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
		onlyEvents := r.holdEvents > 0 && r.holdRequest == 0 || r.dropEvent != ""
		if !r.spent && !onlyEvents && req.Matches(r.matches...) {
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
		if r.holdEvents > 0 && !r.once && watch.Matches(r.matches...) {
			return r
		}
	}
	return &rule{}
}

// drops reports whether an event of a watch is to be lost.
func (rs *rules) drops(watch Request, event []byte) bool {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, r := range rs.list {
		if r.dropEvent != "" && !r.spent && watch.Matches(r.matches...) && bytes.Contains(event, []byte(r.dropEvent)) {
			r.spent = true
			return true
		}
	}
	return false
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
