package history

import (
	"cmp"
	"errors"
	"fmt"
	"sort"
	"time"

	"k8s.io/utils/ptr"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// transitAllowance is how long a write may take from its sender's check of the
// deadline to the proxy. That can include a TLS handshake on a busy machine.
const transitAllowance = time.Second

// checkDeadlines finds the writes that a leader sent after its right to write had
// run out, even if nobody had taken the Lease yet.
//
// That right ends one renew deadline after the leader sent its last successful
// renewal. The proxy sees a renewal slightly after it was sent, and counts one
// whose answer was lost, so the deadline used here is never too early.
func (h History) checkDeadlines(terms []Term) error {
	claims := map[string][]proxy.Request{}
	for _, r := range h.Records() {
		if r.Stored.Holder() != "" {
			claims[r.Client] = append(claims[r.Client], r)
		}
	}

	var found Violations
	for _, w := range h.Work() {
		i := TermAt(terms, w.Arrived)
		if i < 0 || terms[i].Client != w.Client {
			continue // checkOverlap reports it.
		}
		own := claims[w.Client]
		last := sort.Search(len(own), func(i int) bool { return own[i].Reached.After(w.Arrived) }) - 1
		if last < 0 {
			continue
		}
		deadline := cmp.Or(h.RenewDeadlines[w.Client], leaseDuration(own[last]))
		if age := w.Arrived.Sub(own[last].Arrived); age > deadline+transitAllowance {
			found.Add(fmt.Errorf("%w: at %s the last renewal was %s old, and the deadline is %s: %s",
				ErrPastDeadline, clock(w.Arrived), age.Round(time.Millisecond), deadline, w))
		}
	}
	return errors.Join(found...)
}

func leaseDuration(claim proxy.Request) time.Duration {
	return time.Duration(ptr.Deref(claim.Stored.Lease.Spec.LeaseDurationSeconds, 0)) * time.Second
}
