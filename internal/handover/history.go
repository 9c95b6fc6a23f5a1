package handover

import (
	"slices"
	"sync"
	"time"
)

// MaxTerms is how many terms a History keeps.
const MaxTerms = 16

// A Term describes one term of this process. All its times are on this process's clock.
type Term struct {
	Identity string
	Predecessor

	// Opened is when the caches had caught up and the guard opened, which completes the
	// handover. Opened and Ended are zero until those things happen.
	Won, Opened, Ended time.Time
	// Outcome says why the term ended.
	Outcome error
}

// CatchUp is the time from the win until the guard opened. ok is false if it has not.
func (t Term) CatchUp() (took time.Duration, ok bool) {
	if t.Opened.IsZero() {
		return 0, false
	}
	return t.Opened.Sub(t.Won), true
}

// Gap is the time in which nobody took new work: the predecessor's drain, and then from
// GapStart until the guard opened, which includes the catch-up. ok
// is false if the guard has not opened, or if there is nothing to count from.
func (t Term) Gap() (gap time.Duration, ok bool) {
	if t.Opened.IsZero() || t.GapStart.IsZero() {
		return 0, false
	}
	return t.Drain + t.Opened.Sub(t.GapStart), true
}

// A History holds the latest terms of a process. The Runner writes it, and the metrics
// server reads it. The zero value is empty, and is safe for concurrent use.
type History struct {
	mu        sync.Mutex
	terms     []*Term // newest first
	observers []func(Term)
}

// Recent returns the latest terms, newest first. A nil History has none.
func (h *History) Recent() (terms []Term) {
	if h == nil {
		return nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, t := range h.terms {
		terms = append(terms, *t)
	}
	return terms
}

// Observe calls observer for each later handover, when it is complete. The new leader
// waits for observer, which must not block or use the History.
func (h *History) Observe(observer func(Term)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.observers = append(h.observers, observer)
}

// An Entry is the place of one term in a History.
type Entry struct {
	history *History
	term    *Term
}

// Begin adds a term that has just been won, and forgets the oldest if need be.
func (h *History) Begin(identity string, p Predecessor) *Entry {
	t := &Term{Identity: identity, Predecessor: p, Won: time.Now()}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.terms = slices.Insert(h.terms[:min(len(h.terms), MaxTerms-1)], 0, t)
	return &Entry{h, t}
}

// Open records that the handover is complete, and returns the term as it is now.
func (e *Entry) Open() Term {
	e.history.mu.Lock()
	defer e.history.mu.Unlock()
	e.term.Opened = time.Now()
	for _, observer := range e.history.observers {
		observer(*e.term)
	}
	return *e.term
}

// End records that the term has ended. Only the first call counts, and a nil Entry
// records nothing.
func (e *Entry) End(outcome error) {
	if e == nil {
		return
	}
	e.history.mu.Lock()
	defer e.history.mu.Unlock()
	if e.term.Ended.IsZero() {
		e.term.Ended, e.term.Outcome = time.Now(), outcome
	}
}
