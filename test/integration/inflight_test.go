package integration

import (
	"slices"
	"syscall"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

func createLease(s *harness.Scenario, spec coordinationv1.LeaseSpec) {
	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: harness.LeaseName}, Spec: spec}
	_, err := s.Outsider.CoordinationV1().Leases(s.Namespace).Create(s.Context(), lease, metav1.CreateOptions{})
	s.Must(err)
}

func TestReleaseWaitsForAWriteInFlight(t *testing.T) {
	forEach(t, append(slices.Clone(operators), unruly), lasting, func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		lift := a.Proxy.Inject(proxy.Delay(proxy.UntilLifted), s.Copy)
		s.Edit(harness.Source)
		a.Awaits(ever, proxy.Faulted)
		a.Send(syscall.SIGTERM)
		if s.Program == unruly {
			// Its loop gives up on the write, so nothing but the guard remembers it.
			a.Logs("Goroutine collected", "name", "mirror")
		}
		// Two renewals give a wrong release its chance.
		s.Await(s.Await(time.Now(), proxy.Claim).Arrived, proxy.Claim)

		lift()
		write := s.Await(ever, proxy.Faulted, proxy.Answered)
		if release := a.Awaits(ever, proxy.Release); release.Arrived.Before(write.Answered) {
			t.Errorf("%s came before the answer to %s", release, write)
		}
		a.Exits(0)
		b.Works()
		s.Settle()
	})
}

func TestUnansweredWriteKeepsTheLease(t *testing.T) {
	forEach(t, append(slices.Clone(operators), unruly), lasting, func(_ *testing.T, s *harness.Scenario) {
		a := s.Leader("a", "--shutdown-timeout=2s")
		a.Proxy.Inject(proxy.Stall(), s.Copy)
		s.Edit(harness.Source)
		a.Awaits(ever, proxy.Faulted)
		a.Send(syscall.SIGTERM)
		a.Exits(1)
		s.Never("the Lease was released with a write unanswered", proxy.Release)
	})
}

func TestOneLeaseWriteGoesWrong(t *testing.T) {
	type mishap struct {
		write string
		fault proxy.Fault
	}
	mishaps := map[string]mishap{}
	for _, write := range []string{"acquire", "renew", "release"} {
		mishaps[write+" answered late"] = mishap{write, proxy.DelayAnswer(1500 * time.Millisecond)}
		mishaps[write+" never answered"] = mishap{write, proxy.DelayAnswer(proxy.UntilLifted)}
		mishaps[write+" loses its answer"] = mishap{write, proxy.LoseAnswer()}
		mishaps[write+" lands in the next term"] = mishap{write, proxy.Delay(proxy.UntilLifted)}
	}
	forEachCase(t, operators, lasting, mishaps, func(t *testing.T, s *harness.Scenario, tc mishap) {
		createLease(s, coordinationv1.LeaseSpec{})
		a := s.Add("a")
		trouble := func(write string, match proxy.Match) {
			if write == tc.write {
				a.Proxy.Inject(tc.fault.Once(), match)
			}
		}
		trouble("acquire", proxy.Claim)
		a.Start().Works()
		trouble("renew", proxy.Claim)
		b := s.Standby("b")
		a.Renews(2)
		trouble("release", proxy.Release)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		b.Works()

		s.Must(a.Proxy.Heal())
		s.Await(ever, proxy.Faulted, proxy.Answered)
		s.Settle()
		if terms := s.History().Terms(); len(terms) != 2 {
			t.Errorf("the terms are %v, want one for each replica", terms)
		}
	})
}

func TestStopWithAnAcquisitionUnanswered(t *testing.T) {
	type doubt struct {
		fault  proxy.Fault
		until  proxy.Match
		exists bool
	}
	forEachCase(t, operators, lasting, map[string]doubt{
		"it has landed":        {proxy.DelayAnswer(proxy.UntilLifted), proxy.Succeeded, true},
		"it will land":         {proxy.Delay(proxy.UntilLifted), proxy.Faulted, true},
		"it will make a Lease": {proxy.Delay(proxy.UntilLifted), proxy.Faulted, false},
	}, func(_ *testing.T, s *harness.Scenario, tc doubt) {
		if tc.exists {
			createLease(s, coordinationv1.LeaseSpec{})
		}
		a := s.Add("a")
		lift := a.Proxy.Inject(tc.fault, proxy.Claim)
		a.Start().Awaits(ever, proxy.Claim, tc.until)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		s.Never("it worked without knowing that it led", s.Copy)

		lift()
		s.Await(ever, proxy.Claim, proxy.Answered)
		s.Leader("b")
		s.Settle()
	})
}

func TestReleaseThatCannotGetThrough(t *testing.T) {
	forEach(t, operators, expiring, func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		lift := a.Proxy.Inject(proxy.Delay(proxy.UntilLifted), proxy.Release)
		a.Send(syscall.SIGTERM)
		a.Exits(1)
		a.Says("Exiting", "release")
		b.Works()

		lift()
		if late := s.Await(ever, proxy.Faulted, proxy.Answered); proxy.Succeeded(late) {
			t.Errorf("a late release erased the successor: %s", late)
		}
		s.Settle()
	})
}
