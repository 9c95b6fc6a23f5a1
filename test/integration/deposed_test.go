package integration

import (
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

// wantDeposed waits for a stubborn leader to notice its loss, and then offers
// it work for as long as it lives.
func wantDeposed(s *harness.Scenario, r *harness.Actor) {
	r.Logs("Lease lost")
	bait := s.Edit(harness.Source)
	stop := s.Churn()
	r.Exits(1)
	stop()
	s.Never("it wrote after losing the lease", r.Sent, s.Copy, harness.AtLeast(bait))
	s.Never("it released a lease that it had lost", r.Sent, proxy.Release)
}

func TestLeaderCannotRenewWhileOtherTrafficFlows(t *testing.T) {
	type trouble struct {
		fault proxy.Fault
		of    proxy.Match
	}
	forEachCase(t, operators, expiring, map[string]trouble{
		"stalled":   {proxy.Stall(), proxy.Lease},
		"throttled": {proxy.Throttle(), proxy.Lease},
		// These renewals land, and the leader's own watch shows them.
		"never answered": {proxy.DelayAnswer(proxy.UntilLifted), proxy.Claim},
		// These land only once the successor leads.
		"held on the way": {proxy.Delay(proxy.UntilLifted), proxy.Claim},
	}, func(_ *testing.T, s *harness.Scenario, tc trouble) {
		a, b := s.Leader("a", stubborn), s.Standby("b")
		s.Churn()
		a.Proxy.Inject(tc.fault, tc.of)
		wantDeposed(s, a)
		b.Works()
		s.Must(a.Proxy.Heal())
		b.Renews(1)
		s.Settle()
	})
}

func TestLeaderFrozenPastExpiry(t *testing.T) {
	forEach(t, operators, expiring, func(_ *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a", stubborn), s.Standby("b")
		// No guard can stop a write that is frozen between its check and the
		// wire, so the leader is idle when it freezes.
		a.Renews(2)
		a.Send(syscall.SIGSTOP)
		b.Awaits(ever, proxy.Claim, proxy.Succeeded)
		b.Works()

		// It wakes to work that nobody has done, and only its clock can warn it.
		a.Proxy.Inject(proxy.Stall(), proxy.Lease)
		lift := b.Proxy.Inject(proxy.Stall(), s.Copy)
		s.Edit(harness.Source)
		a.Send(syscall.SIGCONT)
		wantDeposed(s, a)
		lift()
		s.Settle()
	})
}

func patchLease(s *harness.Scenario, patch string) {
	_, err := s.Outsider.CoordinationV1().Leases(s.Namespace).
		Patch(s.Context(), harness.LeaseName, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	s.Must(err)
}

func deleteLease(s *harness.Scenario) {
	s.Must(s.Outsider.CoordinationV1().Leases(s.Namespace).Delete(s.Context(), harness.LeaseName, metav1.DeleteOptions{}))
}

func blankLease(s *harness.Scenario) { patchLease(s, `{"spec":{"holderIdentity":""}}`) }

func emptyLease(s *harness.Scenario) { patchLease(s, `{"spec":null}`) }

func giveLeaseAway(s *harness.Scenario) { patchLease(s, `{"spec":{"holderIdentity":"stranger"}}`) }

func TestLeaseTakenFromItsHolder(t *testing.T) {
	forEachCase(t, operators, expiring, map[string]func(*harness.Scenario){
		"blanked":          blankLease,
		"given to another": giveLeaseAway,
	}, func(_ *testing.T, s *harness.Scenario, tamper func(*harness.Scenario)) {
		a, b := s.Leader("a", stubborn), s.Standby("b")
		s.Churn()
		tamper(s)
		wantDeposed(s, a)
		b.Works()
		s.Settle()
	})
}

func TestRefusedWritesAreExplainedAndCounted(t *testing.T) {
	// The margin is how long a deposed process lives, and so can be scraped.
	timings := harness.Timings(10*time.Minute, 5*time.Minute, time.Second)
	forEach(t, operators, timings, func(t *testing.T, s *harness.Scenario) {
		const refused = "stepdown_refused_writes_total"
		a := s.Leader("a", stubborn)
		if n, err := a.Metric(s.Context(), refused); err != nil || n != 0 {
			t.Errorf("a leader counts %v refused writes (%v)", n, err)
		}
		giveLeaseAway(s)
		a.Logs("Lease lost")
		bait := s.Edit(harness.Source)
		a.Says("write refused by the guard", harness.Source, "stranger")
		if n, err := a.Metric(s.Context(), refused); err != nil || n == 0 {
			t.Errorf("a deposed leader counts %v refused writes (%v)", n, err)
		}
		wantLeading(t, s, a, 0)
		s.Never("it wrote after losing the lease", s.Copy, harness.AtLeast(bait))
	})
}

func TestLeaseTakenBehindItsHoldersBack(t *testing.T) {
	forEachCase(t, operators, expiring, map[string]func(*harness.Scenario){
		"blanked": blankLease,
		"emptied": emptyLease,
		"deleted": deleteLease,
	}, func(_ *testing.T, s *harness.Scenario, tamper func(*harness.Scenario)) {
		a, b := s.Leader("a", stubborn), s.Standby("b")
		s.Churn()
		a.Proxy.Inject(proxy.Stall(), proxy.Lease)
		tamper(s)
		wantDeposed(s, a)
		b.Works()
		s.Settle()
	})
}

func TestLeaderRecreatesADeletedLease(t *testing.T) {
	forEach(t, operators, unhurried, func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		before := time.Now()
		deleteLease(s)
		a.Awaits(before, proxy.Claim, proxy.Succeeded)
		a.Works()
		s.Never("the standby tried for the Lease", b.Sent, proxy.Claim)
		if terms := s.History().Terms(); len(terms) != 1 {
			t.Errorf("the terms are %v, want one", terms)
		}
		s.Settle()
	})
}

func TestOthersMetadataSurvivesAHandover(t *testing.T) {
	forEach(t, operators, lasting, func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		patchLease(s, `{"metadata":{"labels":{"team":"storage"},"annotations":{"note":"keep"}}}`)
		a.Renews(1)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		if lease := b.Renews(1).Stored.Lease; lease.Labels["team"] != "storage" || lease.Annotations["note"] != "keep" {
			t.Errorf("the labels are %v and the annotations %v", lease.Labels, lease.Annotations)
		}
		s.Settle()
	})
}
