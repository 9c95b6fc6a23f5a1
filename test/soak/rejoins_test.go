//go:build soak

package soak

import (
	"context"
	"fmt"
	"math"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

const (
	// Enough to fill what is bounded, such as the list of ended terms.
	warmUpRejoins = 300
	// One term in so many ends with a write unanswered, and waits out its claim.
	cutOffEvery = 50
	// A leak of one goroutine or a few hundred bytes for each term is beyond these.
	goroutineSlack = 10
	heapSlack      = 150 << 10
)

func TestRejoins(t *testing.T) {
	s := harness.New(t, harness.DemoOperator, harness.Timings(10*time.Second, 8*time.Second, time.Second)...)
	r := s.Add("a", "--leader-elect-rejoin")
	// With so eager a collector, the heap in use is the live heap.
	r.Spec.Env = []string{"GOGC=2"}
	r.Start().Works()

	for i := range warmUpRejoins {
		rejoin(s, r, i%cutOffEvery == 0)
	}
	goroutinesBefore, heapBefore := footprint(s, r)
	goroutines, heap := goroutinesBefore, heapBefore
	for done := 0; done < *rejoins; {
		rejoin(s, r, done%cutOffEvery == 0)
		if done++; done%250 == 0 || done == *rejoins {
			goroutines, heap = footprint(s, r)
			t.Logf("over %d rejoins, goroutines went from %.0f to %.0f and the live heap from %.0f to %.0f KiB",
				done, goroutinesBefore, goroutines, heapBefore/1024, heap/1024)
		}
	}
	if goroutines > goroutinesBefore+goroutineSlack || heap > heapBefore+heapSlack {
		t.Error("the process has grown")
	}
	s.Settle()
	if terms, want := len(s.History().Terms()), 1+warmUpRejoins+*rejoins; terms != want {
		t.Errorf("there were %d terms, want %d", terms, want)
	}
}

// forgeRelease ends the holder's term with what looks like the release of a drained one, so
// that the Lease is free at once.
func forgeRelease(ctx context.Context, leases coordinationclient.LeaseInterface, name string) (*coordinationv1.Lease, error) {
	lease, err := leases.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	note := fmt.Sprintf(`{"version":1,"identity":"test","released":{"transitions":%d,"drained":true}}`, *lease.Spec.LeaseTransitions)
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{"stepdown/holder":%q}},"spec":{"holderIdentity":"","leaseDurationSeconds":1}}`, note)
	return leases.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
}

// rejoin ends a term, and waits until the next has done its work. It lets the
// writes finish, since one that is cut off makes the next term wait out the claim.
func rejoin(s *harness.Scenario, r *harness.Actor, cutOff bool) {
	lift := func() {}
	if cutOff {
		lift = r.Proxy.Inject(proxy.DelayAnswer(proxy.UntilLifted).Once(), s.Copy)
		// If the cache has not yet seen the last write, the held one is a conflict, and may
		// carry the version before this edit.
		r.Awaits(time.Time{}, s.Copy, proxy.Faulted, harness.AtLeast(s.Edit(harness.Source)-1))
	}

	before := time.Now()
	blanked, err := forgeRelease(s.Context(), s.Outsider.CoordinationV1().Leases(s.Namespace), harness.LeaseName)
	s.Must(err)
	identity := r.Awaits(before, proxy.Succeeded, func(req proxy.Request) bool {
		return proxy.Claim(req) && !req.Sent.Lease.Spec.AcquireTime.Equal(blanked.Spec.AcquireTime)
	}).Sent.Holder()
	lift()

	r.Awaits(before, func(req proxy.Request) bool {
		return req.Stored.ConfigMap != nil && req.Stored.ConfigMap.Data["leader"] == identity
	})
	r.Awaits(before, s.Copy, proxy.Succeeded, harness.AtLeast(s.Edit(harness.Source)))
	// A read behind the last answer gives the replica time to take that answer in.
	_, _, err = r.Get(s.Context(), replica.Probes, "/healthz")
	s.Must(err)
}

// footprint returns the least of several readings, so that what is only passing
// through does not count.
func footprint(s *harness.Scenario, r *harness.Actor) (goroutines, heap float64) {
	read := func(metric string) float64 {
		value, err := r.Metric(s.Context(), metric)
		s.Must(err)
		return value
	}
	goroutines, heap = math.Inf(1), math.Inf(1)
	for range 5 {
		r.Renews(1)
		goroutines, heap = min(goroutines, read("go_goroutines")), min(heap, read("go_memstats_heap_alloc_bytes"))
	}
	return goroutines, heap
}
