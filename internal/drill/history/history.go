// Package history checks that only the holder of a Lease wrote, for any operator.
// It looks only at the requests that the proxies recorded, and never at what a
// replica says of itself.
package history

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// Outsider is the client name of whoever is not a replica: the user who edits
// objects, or the administrator who tampers with the Lease. Its writes are
// facts that replicas must cope with, and are not judged.
const Outsider = "outsider"

// The ways in which a history can be wrong. Use [errors.Is] to tell them apart.
var (
	// ErrOverlap is a write that reached the server outside its sender's term.
	ErrOverlap = errors.New("write outside its term")
	// ErrUsurped is the record of a live term, erased or taken before its expiry.
	ErrUsurped = errors.New("live Lease record erased or taken early")
	// ErrPastDeadline is a write that its sender should have refused, because it
	// had not renewed the Lease within its renew deadline.
	ErrPastDeadline = errors.New("write past the renew deadline")
)

// A History is everything that was sent to the server about one Lease and the
// work that it protects.
type History struct {
	// Requests must include every write to the Lease.
	Requests []proxy.Request
	// Namespace holds the Lease.
	Namespace string
	// Lease is the name of the Lease.
	Lease string
	// LegacyLock names a ConfigMap in Namespace that is a lock and not work.
	LegacyLock string
	// ProvenDead says since when a client is dead in a way that a successor can
	// prove, through a shared state directory. Its record may be taken at once.
	ProvenDead map[string]time.Time
	// RenewDeadlines has the renew deadline of each client, where it is known.
	// Any other client is held to the lease duration in its own record.
	RenewDeadlines map[string]time.Duration
}

// Check returns an error for each rule that the history breaks, of those that
// must hold at every moment and under every fault.
func (h History) Check() error {
	terms, usurped := h.terms()
	return errors.Join(usurped, h.checkOverlap(terms), h.checkDeadlines(terms))
}

// Work returns the writes that only a leader may make, in the order in which
// they reached the server. What the server made of them does not matter.
func (h History) Work() []proxy.Request {
	return h.Writes(func(r proxy.Request) bool {
		switch r.Resource {
		case "leases", "events", "tokenreviews", "subjectaccessreviews", "selfsubjectaccessreviews":
			// A custom resource may have one of these names.
			if r.Group == "" || strings.HasSuffix(r.Group, ".k8s.io") {
				return false
			}
		}
		isLock := h.LegacyLock != "" && r.Namespace == h.Namespace && r.Name == h.LegacyLock
		return r.Client != Outsider && !isLock
	})
}

// Writes returns the matching writes that reached the server, in that order.
func (h History) Writes(match proxy.Match) []proxy.Request {
	var writes []proxy.Request
	for _, r := range h.Requests {
		if proxy.Write(r) && !r.Reached.IsZero() && match(r) {
			writes = append(writes, r)
		}
	}
	slices.SortStableFunc(writes, func(a, b proxy.Request) int { return a.Reached.Compare(b.Reached) })
	return writes
}

// Violations collects the first few errors, which keeps a report readable when
// one bug breaks a rule a thousand times.
type Violations []error

// Add keeps err, unless there are enough already.
func (v *Violations) Add(err error) {
	if len(*v) < 5 {
		*v = append(*v, err)
	}
}

func clock(t time.Time) string { return t.Format("15:04:05.000") }
