//go:build soak

package integration

import (
	"context"
	"syscall"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/test/harness"
)

var defaultTimings = harness.Timings(15*time.Second, 10*time.Second, 2*time.Second)

// slowCopies makes each write of a copy take d, unless the server gives up on it.
func slowCopies(s *harness.Scenario, d time.Duration) {
	s.AdmitCopies(func(ctx context.Context, _ admissionv1.Operation, _ *corev1.ConfigMap) *metav1.Status {
		sleep.For(ctx, d)
		return nil
	})
}

func lengthened(r proxy.Request) bool {
	return r.Stored.Lease != nil && *r.Stored.Lease.Spec.LeaseDurationSeconds > 60
}

func TestAWriteThatNeedsLongerThanTheLeaseSucceeds(t *testing.T) {
	// A webhook may take at most 30 s.
	forEachCase(t, operators, defaultTimings, map[string]time.Duration{"20s": 20 * time.Second, "30s": 29800 * time.Millisecond},
		func(t *testing.T, s *harness.Scenario, d time.Duration) {
			a, _ := s.Leader("a"), s.Standby("b")
			slowCopies(s, d)
			a.Works()
			if terms := s.History().Terms(); len(terms) != 1 {
				t.Errorf("the terms are %v, want one", terms)
			}
		})
}

// At these timings a write has six seconds.
func TestALargeDeleteCollectionSucceeds(t *testing.T) {
	forEach(t, only(unruly), expiring, func(_ *testing.T, s *harness.Scenario) {
		s.Must(s.Grant(s.Context(), schema.GroupResource{Resource: "configmaps"}, "deletecollection"))
		s.Must(s.Populate(s.Context(), 8000))
		a := s.Leader("a", "--mischief=purge")
		a.Send(syscall.SIGUSR1)
		a.Logs("Purged")
	})
}

// The checker fails the test if the released standby does not wait for the longer claim.
func TestTheLastReleaseHonoursALengthenedClaim(t *testing.T) {
	previous, err := harness.LastRelease.Program(t.Context(), harness.DemoOperator)
	if err != nil {
		t.Fatal(err)
	}
	signals := map[string]syscall.Signal{"TERM": syscall.SIGTERM, "KILL": syscall.SIGKILL}
	forEachCase(t, only(harness.DemoOperator), expiring, signals, func(_ *testing.T, s *harness.Scenario, signal syscall.Signal) {
		a := s.Leader("a")
		s.Program = previous
		b := s.Standby("b")
		held, _ := holdCopy(s, time.Minute)
		<-held
		a.Awaits(ever, proxy.Claim, lengthened)
		a.Works()
		a.Send(signal)
		b.Works()

		s.Program = harness.DemoOperator
		c := s.Standby("c")
		b.Send(syscall.SIGTERM)
		c.Works()
		s.Settle()
	})
}
