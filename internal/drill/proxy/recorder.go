package proxy

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"
)

// A Recorder keeps the requests of any number of proxies in the order of their
// arrival. The zero value is ready for use.
type Recorder struct {
	mu       sync.Mutex
	requests []Request
	changed  chan struct{}
}

// Requests returns the matching requests as they stand now.
func (rec *Recorder) Requests(matches ...Match) []Request {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	var found []Request
	for _, r := range rec.requests {
		if r.Matches(matches...) {
			found = append(found, r)
		}
	}
	return found
}

// Wait returns the first matching request that arrived after since, waiting for
// one if need be. The zero time takes in the whole record. A request is tried
// again each time it advances, so matches may ask for its answer.
func (rec *Recorder) Wait(ctx context.Context, since time.Time, matches ...Match) (Request, error) {
	for {
		rec.mu.Lock()
		first, _ := slices.BinarySearchFunc(rec.requests, since.Add(1), func(r Request, t time.Time) int { return r.Arrived.Compare(t) })
		for _, r := range rec.requests[first:] {
			if r.Matches(matches...) {
				rec.mu.Unlock()
				return r, nil
			}
		}
		if rec.changed == nil {
			rec.changed = make(chan struct{})
		}
		changed := rec.changed
		rec.mu.Unlock()

		select {
		case <-changed:
		case <-ctx.Done():
			return Request{}, fmt.Errorf("waiting for a request: %w", context.Cause(ctx))
		}
	}
}

// Dump writes the matching requests to w, one to a line.
func (rec *Recorder) Dump(w io.Writer, matches ...Match) {
	for _, r := range rec.Requests(matches...) {
		fmt.Fprintf(w, "%s %s", r.Arrived.Format("15:04:05.000"), r)
		if Answered(r) {
			fmt.Fprintf(w, " (reached +%s, answered +%s)",
				r.Reached.Sub(r.Arrived).Round(time.Millisecond), r.Answered.Sub(r.Arrived).Round(time.Millisecond))
		}
		fmt.Fprintln(w)
	}
}

// An entry is the means to advance one recorded request.
type entry func(change func(*Request))

func (rec *Recorder) add(r Request) entry {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	r.Arrived = time.Now()
	i := len(rec.requests)
	rec.requests = append(rec.requests, r)
	rec.wake()
	return func(change func(*Request)) {
		rec.mu.Lock()
		defer rec.mu.Unlock()
		change(&rec.requests[i])
		rec.wake()
	}
}

func (rec *Recorder) wake() {
	if rec.changed != nil {
		close(rec.changed)
		rec.changed = nil
	}
}
