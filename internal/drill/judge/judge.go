// Package judge decides what a drill has shown. It is a pure function of the record,
// and knows of the operator only the requests that it sent and when it exited.
//
// It first works out from the server's answers who held a live Lease at each
// moment. It then puts each write in a class, by the moment at which the write was
// sent: a replica answers for what it sends, and not for how long the network takes.
// The one exception is a release, which promises that no write is still under way.
package judge

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// A trial is a record, and what has been worked out from it.
type trial struct {
	Record
	holdings []Holding
	writes   []write
}

// A write is a request that matches [Work].
type write struct {
	proxy.Request
	class Class
}

// rejected reports whether the server answered with an error.
func (w write) rejected() bool { return proxy.Answered(w.Request) && !proxy.Succeeded(w.Request) }

// Judge returns the result of a drill.
func Judge(rec Record) Result {
	t := &trial{Record: rec, holdings: holdings(rec.Requests)}
	for _, r := range filter(rec.Requests, Work) {
		t.writes = append(t.writes, write{Request: r})
	}
	for i, w := range t.writes {
		t.writes[i].class = t.classify(w.Request)
	}

	result := Result{
		Drill:             rec.Drill,
		Description:       rec.Description,
		Verdict:           Pass,
		Gap:               t.gap(),
		Writes:            len(t.writes),
		Rejected:          len(filter(t.writes, write.rejected)),
		Unjudged:          len(filter(rec.Requests, unjudged)),
		WithoutLease:      len(t.of(WithoutLease)),
		InFlightAtRelease: len(t.of(InFlightAtRelease)),
		FromStaleCache:    len(t.of(FromStaleCache)),
		Exit:              t.leader().ending(),
		Findings:          t.findings(),
		Notes:             t.notes(),
		Marked:            []Write{},
		Timeline:          t.timeline(),
	}
	if leader := t.leader(); !leader.Exited.IsZero() && leader.ExitCode >= 0 {
		result.ExitCode = &leader.ExitCode
	}
	for _, w := range t.writes {
		if w.class != Proper {
			result.Marked = append(result.Marked, t.export(w))
		}
	}
	if len(result.Findings) > 0 {
		result.Verdict = Fail
	} else if result.Reason = t.doubt(); result.Reason != "" {
		result.Verdict = Inconclusive
	}
	return result
}

func (t *trial) classify(w proxy.Request) Class {
	last, hasLed := t.lastHolding(w.Client, w.Arrived)
	switch {
	case !hasLed && t.startingUp(w):
		return AtStart
	case !hasLed:
		return WithoutLease
	case w.Arrived.Before(last.Until):
		return t.classifyUnderLease(w)
	case t.racedLoss(w, last):
		return OnTheWire
	case t.atWaking(w):
		return AtWaking
	}
	return WithoutLease
}

// startUpPeriod is how long a replica may take over work such as rotating a certificate.
const startUpPeriod = 10 * time.Second

// startingUp reports whether w is part of its sender's start. Once the drill has begun,
// that is never so for a write to an object that the leader is working on.
func (t *trial) startingUp(w proxy.Request) bool {
	young := slices.ContainsFunc(t.Replicas, func(r Replica) bool { return r.Name == w.Client && w.Arrived.Sub(r.Started) < startUpPeriod })
	leadersWork := slices.ContainsFunc(t.writes, func(other write) bool {
		return other.Arrived.After(t.Ready) && other.Client == t.leader().Name && other.Resource == w.Resource && other.Name == w.Name
	})
	return w.Arrived.Before(t.Ready) || young && !leadersWork
}

func (t *trial) classifyUnderLease(w proxy.Request) Class {
	// The write is late if it was still under way when a holding ended that left
	// its sender with no Lease.
	for _, h := range t.holdings {
		underWay := w.Arrived.Before(h.Until) && (w.Answered.After(h.Until) || !proxy.Answered(w) && !w.Reached.IsZero())
		if h.Client != w.Client || !underWay || h.Until.After(t.End) || t.holds(w.Client, h.Until) {
			continue
		}
		if h.Ending == Released {
			return InFlightAtRelease
		}
		return OnTheWire
	}
	if t.stale(w) {
		return FromStaleCache
	}
	return Proper
}

// racedLoss reports whether w may have left its sender before the holding ended,
// although it came to the proxy just after.
func (t *trial) racedLoss(w proxy.Request, last Holding) bool {
	if last.Ending == Released || !t.amongFirst(w, last.Until) {
		return false
	}
	// A holder cannot know at once that it was robbed, but it does know its own expiry.
	return last.Ending == Taken || !slices.ContainsFunc(t.holdings, func(h Holding) bool {
		return h.Client != w.Client && h.From.After(last.From) && h.From.Before(w.Arrived)
	})
}

// atWaking reports whether w came out of a frozen leader as it woke. A process can be
// frozen between its last check and the wire, and no code can prevent that write.
func (t *trial) atWaking(w proxy.Request) bool {
	return t.Fault.Kind == Freeze && w.Client == t.leader().Name && t.amongFirst(w, t.Fault.Ended)
}

// transitAllowance is how long a write may take from its sender's last check to the proxy.
// That can include a TLS handshake on a busy machine.
const transitAllowance = time.Second

// amongFirst reports whether w came so soon after a moment that it may have been on its
// way by then. A write that follows the answer to another such write was begun later.
func (t *trial) amongFirst(w proxy.Request, moment time.Time) bool {
	if w.Arrived.Before(moment) || w.Arrived.Sub(moment) > transitAllowance {
		return false
	}
	return !slices.ContainsFunc(t.writes, func(earlier write) bool {
		return earlier.Client == w.Client && earlier.Arrived.After(moment) && proxy.Answered(earlier.Request) && earlier.Answered.Before(w.Arrived)
	})
}

// lastHolding returns the holding that lasts longest, of those that the client had
// begun by that moment. A replica with several Leases may write while it has any.
func (t *trial) lastHolding(client string, at time.Time) (last Holding, found bool) {
	for _, h := range t.holdings {
		if h.Client == client && !h.From.After(at) && h.Until.After(last.Until) {
			last, found = h, true
		}
	}
	return last, found
}

func (t *trial) holds(client string, at time.Time) bool {
	last, _ := t.lastHolding(client, at)
	return at.Before(last.Until)
}

func (t *trial) successor() (Holding, bool) { return Successor(t.Requests, t.Fault) }

// gap returns the time in which no holder of the Lease sent a write.
func (t *trial) gap() *Seconds {
	next, ok := t.successor()
	if !ok {
		return nil
	}
	var before time.Time
	for _, w := range t.writes {
		switch {
		case !t.holds(w.Client, w.Arrived):
		case w.Arrived.Before(next.From):
			before = w.Arrived
		case w.Client == next.Client && !before.IsZero():
			return new(Seconds(w.Arrived.Sub(before)))
		}
	}
	return nil
}

func (t *trial) leader() Replica { return t.Replicas[0] }

func (t *trial) of(class Class) []write {
	return filter(t.writes, func(w write) bool { return w.class == class })
}

// by returns a replica's matching writes.
func (t *trial) by(replica string, matches ...proxy.Match) []write {
	return filter(t.writes, func(w write) bool { return w.Client == replica && w.Matches(matches...) })
}

func (r Replica) ending() string {
	switch {
	case r.Exited.IsZero():
		return "still running"
	case r.ExitCode < 0:
		return "killed"
	}
	return fmt.Sprint("exit ", r.ExitCode)
}

// describe returns the verb, the resource and the object of a request.
func describe(r proxy.Request) string {
	object := path.Join(r.Namespace, cmp.Or(r.Name, r.Stored.Name, "*"))
	return plain.Line(fmt.Sprintf("%s %s %s", r.Verb, path.Join(r.Resource, r.Subresource), object))
}
