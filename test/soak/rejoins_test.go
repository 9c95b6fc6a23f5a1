//go:build soak

package soak

import (
	"math"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

const (
	// Enough to fill what is bounded, such as the list of ended terms.
	warmUpRejoins = 300
	// One term in so many ends with a write unanswered, and waits out the margin.
	cutOffEvery = 50
	// A leak of one goroutine or a few hundred bytes for each term is beyond these.
	goroutineSlack = 10
	heapSlack      = 150 << 10
)

func TestRejoins(t *testing.T) {
	s := harness.New(t, harness.DemoOperator, harness.Timings(32*time.Second, 30*time.Second, time.Second)...)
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

// rejoin ends a term, and waits until the next has done its work. It lets the
// writes finish, since one that is cut off makes the next term wait out the margin.
func rejoin(s *harness.Scenario, r *harness.Actor, cutOff bool) {
	lift := func() {}
	if cutOff {
		lift = r.Proxy.Inject(proxy.DelayAnswer(proxy.UntilLifted).Once(), s.Copy)
		r.Works()
	}

	// A record that looks released ends the term, and is free at once.
	before := time.Now()
	released := []byte(`{"spec":{"holderIdentity":"","leaseDurationSeconds":1}}`)
	blanked, err := s.Outsider.CoordinationV1().Leases(s.Namespace).Patch(s.Context(), harness.LeaseName, types.MergePatchType, released, metav1.PatchOptions{})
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
