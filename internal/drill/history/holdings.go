package history

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// An Ending is the way in which a [Holding] ends.
type Ending int

const (
	// Expired means that the holder did not renew in time. It is also the ending
	// of a holding that is still live when the history ends.
	Expired Ending = iota
	// Released means that the holder gave the Lease up, or deleted it.
	Released
	// Taken means that another client overwrote the record before it expired.
	Taken
)

// A Holding is an unbroken period in which the Lease had a live record of one
// client. A [Term] lasts until the next one begins, but a holding ends as soon as
// the record expires. If its client renews after that, a new holding begins.
type Holding struct {
	Client, Identity string
	From, Until      time.Time
	// Expiry is when the last renewal would have run out.
	Expiry time.Time
	Ending Ending
	// EndedBy is the write that released or took the Lease.
	EndedBy proxy.Request
}

// Holdings returns the holdings in order.
func (h History) Holdings() []Holding {
	var holdings []Holding
	// last is the latest holding, for as long as the Lease names its holder.
	var last *Holding
	// renewed is the renewal time in the Lease.
	var renewed *metav1.MicroTime
	for _, r := range h.Writes(func(r proxy.Request) bool {
		changed := r.Stored.Lease != nil || r.Verb == "delete" && proxy.Succeeded(r)
		return changed && r.Resource == "leases" && r.Namespace == h.Namespace && r.Name == h.Lease
	}) {
		holder, before := "", renewed
		if r.Verb != "delete" {
			holder, renewed = r.Stored.Holder(), r.Stored.Lease.Spec.RenewTime
		}
		unchanged, live := last != nil && holder == last.Identity, last != nil && r.Reached.Before(last.Expiry)
		switch {
		case unchanged && (r.Client != last.Client || renewed != nil && renewed.Equal(before)):
			continue // A renewal is the holder's own write, and has a new time.
		case unchanged && live:
			last.Expiry = r.Reached.Add(leaseDuration(r))
			last.Until = last.Expiry
			continue
		case live && r.Client == last.Client:
			last.Until, last.Ending, last.EndedBy = r.Reached, Released, r
		case live:
			last.Until, last.Ending, last.EndedBy = r.Reached, Taken, r
		}
		if last = nil; holder != "" {
			expiry := r.Reached.Add(leaseDuration(r))
			holdings = append(holdings, Holding{Client: r.Client, Identity: holder, From: r.Reached, Until: expiry, Expiry: expiry})
			last = &holdings[len(holdings)-1]
		}
	}
	return holdings
}
