// Package history judges what the proxies recorded of the mirror job. It looks
// only at what reached the API server, never at what a replica says of itself.
package history

import (
	"errors"
	"slices"
	"time"

	"github.com/stepdown/stepdown/test/proxy"
)

// Outsider is the client name of whoever is not a replica: the user who edits
// sources, or the administrator who tampers with the Lease. Its writes are
// facts that replicas must cope with, and are not judged.
const Outsider = "outsider"

// The ways in which a history can be wrong. Use [errors.Is] to tell them apart.
var (
	// ErrOverlap is a write that reached the server outside its sender's term.
	ErrOverlap = errors.New("write outside its term")
	// ErrUsurped is the record of a live term, erased or taken before its expiry.
	ErrUsurped = errors.New("live Lease record erased or taken early")
	// ErrStale is a write of something older than an earlier term wrote.
	ErrStale = errors.New("write older than a predecessor's")
	// ErrUnsettled is a history that does not end in order.
	ErrUnsettled = errors.New("not settled")
)

// A History is everything that was sent to the server about one Lease and the
// job that it protects.
type History struct {
	// Requests must include every write to the Lease and to the sources.
	Requests []proxy.Request
	// Namespace holds the Lease and the sources.
	Namespace string
	// Lease is the name of the Lease.
	Lease string
	// LegacyLock names a ConfigMap in Namespace that is a lock and not work.
	LegacyLock string
	// ProvenDead says since when a client is dead in a way that a successor can
	// prove, through a shared state directory. Its record may be taken at once.
	ProvenDead map[string]time.Time
}

// Check returns an error for each rule that the history breaks, of those that
// must hold at every moment and under every fault.
func (h History) Check() error {
	terms, usurped := h.terms()
	return errors.Join(usurped, h.checkOverlap(terms), h.checkFreshness(terms))
}

// work returns the writes that only a leader may make, in the order in which
// they reached the server. What the server made of them does not matter.
func (h History) work() []proxy.Request {
	return h.reached(func(r proxy.Request) bool {
		switch r.Resource {
		case "leases", "events", "tokenreviews", "subjectaccessreviews", "selfsubjectaccessreviews":
			return false
		}
		isLock := h.LegacyLock != "" && r.Namespace == h.Namespace && r.Name == h.LegacyLock
		return r.Client != Outsider && !isLock
	})
}

func (h History) reached(match proxy.Match) []proxy.Request {
	var writes []proxy.Request
	for _, r := range h.Requests {
		if proxy.Write(r) && !r.Reached.IsZero() && match(r) {
			writes = append(writes, r)
		}
	}
	slices.SortStableFunc(writes, func(a, b proxy.Request) int { return a.Reached.Compare(b.Reached) })
	return writes
}

// violations keeps a report readable when one bug breaks a rule a thousand times.
type violations []error

func (v *violations) add(err error) {
	if len(*v) < 5 {
		*v = append(*v, err)
	}
}

func clock(t time.Time) string { return t.Format("15:04:05.000") }
