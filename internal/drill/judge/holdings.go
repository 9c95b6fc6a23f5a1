package judge

import (
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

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
// client. It ends as soon as the record expires. If its client renews after that, a
// new holding begins. Each renewal counts with the duration that it states.
type Holding struct {
	Client, Identity string
	From, Until      time.Time
	// Expiry is when the last renewal would have run out.
	Expiry time.Time
	Ending Ending
	// EndedBy is the write that released or took the Lease.
	EndedBy proxy.Request
}

// holdingsOf returns the holdings of one Lease, in order.
func holdingsOf(lease types.NamespacedName, requests []proxy.Request) []Holding {
	writes := filter(requests, func(r proxy.Request) bool {
		changed := r.Stored.Lease != nil || r.Verb == "delete" && proxy.Succeeded(r)
		return changed && OnLease(r) && LeaseOf(r) == lease && !r.Harmless && !marksDead(r)
	})
	slices.SortStableFunc(writes, func(a, b proxy.Request) int { return a.Reached.Compare(b.Reached) })

	var holdings []Holding
	// last is the latest holding, for as long as the Lease names its holder.
	var last *Holding
	// renewed is the renewal time in the Lease.
	var renewed *metav1.MicroTime
	for _, r := range writes {
		holder, before := "", renewed
		if r.Verb != "delete" {
			holder, renewed = r.Stored.Holder(), r.Stored.Lease.Spec.RenewTime
		}
		unchanged, live := last != nil && holder == last.Identity, last != nil && r.Reached.Before(last.Expiry)
		switch {
		case unchanged && (r.Client != last.Client || renewed != nil && renewed.Equal(before)):
			continue // A renewal is the holder's own write, and has a new time.
		case unchanged && live:
			last.Expiry = r.Reached.Add(Duration(r))
			last.Until = last.Expiry
			continue
		case live && r.Client == last.Client:
			last.Until, last.Ending, last.EndedBy = r.Reached, Released, r
		case live:
			last.Until, last.Ending, last.EndedBy = r.Reached, Taken, r
		}
		if last = nil; holder != "" {
			expiry := r.Reached.Add(Duration(r))
			holdings = append(holdings, Holding{Client: r.Client, Identity: holder, From: r.Reached, Until: expiry, Expiry: expiry})
			last = &holdings[len(holdings)-1]
		}
	}
	return holdings
}

// Duration returns for how long a [Claim] is good.
func Duration(claim proxy.Request) time.Duration {
	return time.Duration(ptr.Deref(claim.Stored.Lease.Spec.LeaseDurationSeconds, 0)) * time.Second
}
