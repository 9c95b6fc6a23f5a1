package judge

import (
	"encoding/json"
	"net/url"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// A Record is everything that was observed in one drill.
type Record struct {
	// Drill is the drill's name, and Description says what it does.
	Drill, Description string
	// Replicas begins with the one that led first.
	Replicas []Replica
	Requests []proxy.Request
	// Ready is when both replicas had finished starting. Steady is when the leader had also
	// dealt with the churned objects as it found them, so that its later work answers changes.
	// End is when the drill stopped watching.
	Ready, Steady, End time.Time
	// Fault is zero if the drill gave up before it, because the leader had no work.
	Fault   Fault
	Signals []Signal
	// Overdue is how long after TERM the leader was killed, if it had to be.
	Overdue time.Duration
	Churn   Churn
}

// A Replica is one process of the operator.
type Replica struct {
	Name string
	// Exited is zero if the process still ran at the end.
	Started, Exited time.Time
	// ExitCode is -1 if a signal ended the process.
	ExitCode int
}

// A Fault is what the drill did to the operator.
type Fault struct {
	Kind FaultKind
	// Ended is zero for a fault that is over in a moment.
	Began, Ended time.Time
	// Behind is how late the watches of a lagging standby were once it had won.
	Behind time.Duration
}

// A FaultKind names a fault, in the words that label it on a timeline.
type FaultKind string

// The kinds of fault. Signals may come on top of any of them.
const (
	SignalOnly FaultKind = ""
	Freeze     FaultKind = "frozen"
	Partition  FaultKind = "Lease requests hang"
	SlowWrite  FaultKind = "one write is held up"
	Lag        FaultKind = "watches lag"
	Outage     FaultKind = "API server is down"
)

// A Signal is a TERM or a KILL that the first leader was sent.
type Signal struct {
	Name string
	At   time.Time
}

// The names of signals.
const (
	Term = "TERM"
	Kill = "KILL"
)

// Work matches the writes that only a leader may make. Events, reviews, token
// requests, dry runs and the election's own writes are not among them.
func Work(r proxy.Request) bool {
	return proxy.Write(r) && !r.Harmless && r.Resource != "" && !OnLease(r) && !r.Sent.Lock && !r.Stored.Lock
}

// unjudged matches the writes that are neither work nor the election's.
func unjudged(r proxy.Request) bool { return proxy.Write(r) && !Work(r) && !OnLease(r) }

// OnLease matches the requests for Leases.
func OnLease(r proxy.Request) bool { return r.Group == "coordination.k8s.io" && r.Resource == "leases" }

// Claim matches the writes that acquired or renewed a Lease.
func Claim(r proxy.Request) bool {
	return OnLease(r) && !r.Harmless && r.Verb != "delete" && r.Stored.Holder() != "" && !marksDead(r)
}

// marksDead matches the write with which a restarted stepdown replica shortens the claim
// of its dead predecessor. That write names a holder, but does not make its sender one.
func marksDead(r proxy.Request) bool {
	var note struct{ Dead bool }
	return r.Stored.Holder() != "" && json.Unmarshal([]byte(r.Stored.Lease.Annotations["stepdown/holder"]), &note) == nil && note.Dead
}

// LeaseOf returns the Lease that a request names, in its path or its selector.
func LeaseOf(r proxy.Request) types.NamespacedName {
	lease := types.NamespacedName{Namespace: r.Namespace, Name: r.Name}
	if uri, err := url.Parse(r.URI); err == nil && lease.Name == "" {
		if selector, err := fields.ParseSelector(uri.Query().Get("fieldSelector")); err == nil {
			lease.Name, _ = selector.RequiresExactMatch("metadata.name")
		}
	}
	return lease
}

// Elections returns the Leases that replicas compete for: those that one has held
// and another has asked for. That leaves out a Lease that a replica keeps for itself,
// as a heartbeat. If standbys ask for none by name, it returns all that were held.
func Elections(requests []proxy.Request) []types.NamespacedName {
	var held []types.NamespacedName
	asked := map[types.NamespacedName]map[string]bool{}
	for _, r := range requests {
		if !OnLease(r) {
			continue
		}
		lease := LeaseOf(r)
		if asked[lease] == nil {
			asked[lease] = map[string]bool{}
		}
		asked[lease][r.Client] = true
		if Claim(r) && !slices.Contains(held, lease) {
			held = append(held, lease)
		}
	}
	if shared := filter(held, func(lease types.NamespacedName) bool { return len(asked[lease]) > 1 }); len(shared) > 0 {
		return shared
	}
	return held
}

// holdings returns the holdings of all the election's Leases, by their beginning.
func holdings(requests []proxy.Request) []Holding {
	var all []Holding
	for _, lease := range Elections(requests) {
		all = append(all, holdingsOf(lease, requests)...)
	}
	slices.SortStableFunc(all, func(a, b Holding) int { return a.From.Compare(b.From) })
	return all
}

// Successor returns the first holding to begin after the fault did. After an outage it
// can be the old leader's. A freeze or a partition lasts until a standby has taken over
// or has had ample time to, so a holding that begins after it does not count.
func Successor(requests []proxy.Request, fault Fault) (Holding, bool) {
	over := (fault.Kind == Freeze || fault.Kind == Partition) && !fault.Ended.IsZero()
	for _, h := range holdings(requests) {
		if over && h.From.After(fault.Ended) {
			break
		}
		if h.From.After(fault.Began) && !fault.Began.IsZero() {
			return h, true
		}
	}
	return Holding{}, false
}

func filter[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(v T) bool { return !keep(v) })
}
