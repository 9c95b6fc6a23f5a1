package history

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sort"
	"strconv"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// A Term is one replica's time as leader, as the server saw it.
type Term struct {
	Client, Identity string
	// Began is when the acquisition reached the server.
	Began time.Time
	// Released is when the release did, or zero if there was none.
	Released time.Time
}

// Terms returns the terms in order. A record that the Outsider wrote is no term.
func (h History) Terms() []Term {
	terms, _ := h.terms()
	return terms
}

// Records returns the Lease's successive contents. The server's own order is
// used, because two writes can overtake each other on their way to it.
func (h History) Records() []proxy.Request {
	records := h.Writes(func(r proxy.Request) bool {
		return r.Stored.Lease != nil && r.Verb != "delete" && r.Namespace == h.Namespace && r.Name == h.Lease
	})
	version := func(r proxy.Request) uint64 {
		v, _ := strconv.ParseUint(r.Stored.Lease.ResourceVersion, 10, 64)
		return v
	}
	slices.SortStableFunc(records, func(a, b proxy.Request) int { return cmp.Compare(version(a), version(b)) })
	return records
}

// terms replays the Lease's records. It ignores a deletion, since it frees
// nothing: the holder may go on working until its record would have expired.
func (h History) terms() ([]Term, error) {
	var (
		terms []Term
		found Violations
		// claim is the latest write by which the holder, if any, asserted itself.
		claim  proxy.Request
		owners = map[string]string{}
	)
	for _, r := range h.Records() {
		held, holder := claim.Stored.Holder(), r.Stored.Holder()
		if holder == held {
			// Another replica may rewrite a record unchanged, to fence off a late write of its own.
			if r.Client == claim.Client {
				claim = r
			}
			continue
		}
		if held != "" && r.Client != Outsider && r.Client != claim.Client && r.Client != owners[held] {
			if err := h.checkTakeover(claim, r); err != nil {
				found.Add(err)
			}
		}
		claim = r
		switch last := len(terms) - 1; {
		case r.Client == Outsider:
		case holder != "":
			owners[holder] = r.Client
			terms = append(terms, Term{Client: r.Client, Identity: holder, Began: r.Reached})
		case last >= 0 && terms[last].Client == r.Client:
			terms[last].Released = r.Reached
		}
	}
	return terms, errors.Join(found...)
}

func (h History) checkTakeover(claim, next proxy.Request) error {
	if died, ok := h.ProvenDead[claim.Client]; ok && died.Before(next.Reached) {
		return nil
	}
	// A release may have landed although the server died before answering it.
	if slices.ContainsFunc(h.Requests, func(r proxy.Request) bool {
		return r.Client == claim.Client && proxy.Release(r) && !proxy.Answered(r) &&
			r.Reached.After(claim.Reached) && r.Reached.Before(next.Reached)
	}) {
		return nil
	}
	duration := leaseDuration(claim)
	if age := next.Reached.Sub(claim.Reached); age < duration {
		return fmt.Errorf("%w: at %s the record of %.60q was %s old and good for %s: %s",
			ErrUsurped, clock(next.Reached), claim.Stored.Holder(), age.Round(time.Millisecond), duration, next)
	}
	return nil
}

// TermAt returns the index of the latest term to have begun by t, or -1.
func TermAt(terms []Term, t time.Time) int {
	return sort.Search(len(terms), func(i int) bool { return terms[i].Began.After(t) }) - 1
}

// leftOver reports whether w was sent in a term that its sender lost just before
// it began term i. A process that rejoins takes its Lease back at once and waits
// for such writes afterwards, so they are late only once the new term has written.
func leftOver(terms []Term, i int, w proxy.Request) bool {
	if i == 0 {
		return false
	}
	lost, next := terms[i-1], terms[i]
	return lost.Client == w.Client && next.Client == w.Client && lost.Released.IsZero() &&
		w.Arrived.After(lost.Began) && w.Arrived.Before(next.Began)
}

func (h History) checkOverlap(terms []Term) error {
	var found Violations
	working := -1 // the latest term to have written
	for _, w := range h.Work() {
		var why string
		switch i := TermAt(terms, w.Reached); {
		case i < 0:
			why = "nobody had led yet"
		case working < i && leftOver(terms, i, w):
			continue
		case terms[i].Client != w.Client || w.Arrived.Before(terms[i].Began):
			why = fmt.Sprintf("the term of %s had begun %s before", terms[i].Client, w.Reached.Sub(terms[i].Began))
		case !terms[i].Released.IsZero() && w.Reached.After(terms[i].Released):
			why = fmt.Sprintf("the Lease had been released %s before", w.Reached.Sub(terms[i].Released))
		default:
			working = i
			continue
		}
		found.Add(fmt.Errorf("%w: at %s %s: %s", ErrOverlap, clock(w.Reached), why, w))
	}
	return errors.Join(found...)
}
