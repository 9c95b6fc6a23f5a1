package integration

import (
	"context"
	"slices"
	"syscall"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

const rejoin = "--leader-elect-rejoin"

// An outage lasts until the proxy is healed.
type outage func(*proxy.Proxy)

var outages = map[string]outage{
	"refused":   (*proxy.Proxy).Refuse,
	"silent":    func(p *proxy.Proxy) { p.Inject(proxy.Stall()) },
	"throttled": func(p *proxy.Proxy) { p.Inject(proxy.Throttle()) },
}

func wantTerms(t *testing.T, s *harness.Scenario, want int) {
	t.Helper()
	if terms := s.History().Terms(); len(terms) != want {
		t.Errorf("the terms are %v, want %d", terms, want)
	}
}

// hearsOfRenewal waits for a renewal whose answer has got back to the leader,
// since only such a one moves its deadline.
func hearsOfRenewal(s *harness.Scenario, r *harness.Actor) proxy.Request {
	r.Renews(1)
	renewals := s.Recorder.Requests(r.Sent, proxy.Claim, proxy.Verb("update"), proxy.Succeeded)
	s.Must(wait.PollUntilContextCancel(s.Context(), 50*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		heard, err := r.Metric(ctx, "stepdown_lease_renewal_duration_seconds_count")
		return int(heard) >= len(renewals), err
	}))
	return renewals[len(renewals)-1]
}

func TestOutageInsideTheRenewDeadline(t *testing.T) {
	const renewDeadline, retryPeriod = 10 * time.Second, 2 * time.Second
	forEachCase(t, operators, harness.Timings(15*time.Second, renewDeadline, retryPeriod), outages, func(t *testing.T, s *harness.Scenario, begin outage) {
		a, b := s.Leader("a"), s.Standby("b")
		renewal := hearsOfRenewal(s, a)
		begin(a.Proxy)
		begin(b.Proxy)
		time.Sleep(time.Until(renewal.Arrived.Add(renewDeadline - retryPeriod - 500*time.Millisecond)))
		s.Must(a.Proxy.Heal())
		s.Must(b.Proxy.Heal())

		a.Renews(2)
		a.Works()
		wantTerms(t, s, 1)
		s.Settle()
	})
}

func TestOutageBeyondTheRenewDeadline(t *testing.T) {
	forEachCase(t, operators, expiring, outages, func(_ *testing.T, s *harness.Scenario, begin outage) {
		a, b := s.Leader("a", stubborn), s.Standby("b")
		s.Churn()
		begin(a.Proxy)
		begin(b.Proxy)
		wantDeposed(s, a)
		s.Settle()
		b.Exits(0)
	})
}

// mirrorLoop names the goroutine that writes copies when rejoin is on.
func mirrorLoop(s *harness.Scenario) string {
	if s.Program == harness.ControllerRuntime {
		return "controllers/mirror"
	}
	return "mirror"
}

func TestRejoinAfterALongOutage(t *testing.T) {
	forEachCase(t, operators, append(slices.Clone(expiring), rejoin), outages, func(t *testing.T, s *harness.Scenario, begin outage) {
		a, b := s.Leader("a"), s.Standby("b")
		s.Churn()
		begin(a.Proxy)
		begin(b.Proxy)
		a.Logs("Lease lost")
		time.Sleep(leaseDuration)
		for _, r := range []*harness.Actor{a, b} {
			wantLeading(t, s, r, 0)
			if !probe(s, r, "/healthz") || !probe(s, r, "/readyz") {
				t.Errorf("%s fails a probe, so the kubelet would act on the outage", r.Name)
			}
		}
		s.Settle()
		a.Exits(0)
		b.Exits(0)
	})
}

func TestRejoinTakesItsOwnLeaseAtOnce(t *testing.T) {
	timings := harness.Timings(10*time.Minute, 6*time.Second, time.Second)
	forEach(t, operators, append(timings, rejoin), func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		lift := a.Proxy.Inject(proxy.Stall(), proxy.Lease)
		a.Logs("Lease lost")
		a.Logs("Goroutine collected", "name", mirrorLoop(s))
		lift()
		a.Works()
		s.Never("the standby tried for the Lease", b.Sent, proxy.Claim)
		wantTerms(t, s, 2)
		s.Settle()
	})
}

func TestRejoinWaitsForAWriteThatItsLossCutOff(t *testing.T) {
	// The next term waits for the end of the last one's claim, which is well beyond the margin.
	const least = 8 * time.Second
	timings := harness.Timings(14*time.Second, 10*time.Second, time.Second)
	forEach(t, operators, append(timings, rejoin), func(t *testing.T, s *harness.Scenario) {
		a := s.Leader("a")
		lift := a.Proxy.Inject(proxy.Delay(proxy.UntilLifted).Once(), s.Copy)
		s.Edit(harness.Source)
		a.Awaits(ever, proxy.Faulted)

		deposed := time.Now()
		blankLease(s)
		a.Logs("Lease lost")
		lift()
		s.Await(ever, proxy.Faulted, proxy.Answered)
		if waited := a.Works().Arrived.Sub(deposed); waited < least {
			t.Errorf("the next term wrote %v after the loss, want %v or more", waited, least)
		}
		wantTerms(t, s, 2)
		s.Settle()
	})
}

func TestRejoinAsAStandby(t *testing.T) {
	forEach(t, operators, append(slices.Clone(expiring), rejoin), func(_ *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		s.Churn()
		lift := a.Proxy.Inject(proxy.Stall(), proxy.Lease)
		b.Awaits(ever, s.Copy, proxy.Succeeded)
		lift()
		b.Renews(2)
		b.Send(syscall.SIGTERM)
		b.Exits(0)
		a.Works()
		s.Settle()
	})
}

func TestNoRejoinWhileALoopStillRuns(t *testing.T) {
	forEach(t, operators, append(slices.Clone(expiring), rejoin), func(_ *testing.T, s *harness.Scenario) {
		a := s.Leader("a", stubborn)
		giveLeaseAway(s)
		wantDeposed(s, a)
		a.Logs("Goroutine is stuck", "name", mirrorLoop(s))
	})
}

func TestRejoinAfterAFreeze(t *testing.T) {
	forEach(t, operators, append(slices.Clone(expiring), rejoin), func(_ *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		s.Churn()
		a.Send(syscall.SIGSTOP)
		b.Works()
		a.Send(syscall.SIGCONT)
		a.Logs("Lease lost")
		b.Send(syscall.SIGTERM)
		b.Exits(0)
		a.Works()
		s.Settle()
	})
}

func TestCutConnections(t *testing.T) {
	forEach(t, operators, lasting, func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		s.Churn()
		for range 3 {
			a.Proxy.Cut()
			b.Proxy.Cut()
			a.Renews(2)
		}
		a.Works()
		wantTerms(t, s, 1)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		s.Settle()
	})
}

func TestSaturatedRateLimiterDoesNotDelayRenewals(t *testing.T) {
	forEach(t, only(unruly), expiring, func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a", "--mischief=saturate"), s.Standby("b")
		a.Send(syscall.SIGUSR1)
		a.Logs("Rate limiter saturated")
		a.Renews(renewalsPerLease)
		wantTerms(t, s, 1)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		b.Works()
		s.Settle()
	})
}

func TestAPIServerRestart(t *testing.T) {
	t.Parallel()
	harness.Pace(t)
	cp := harness.PrivateControlPlane(t, controlplane.Options{})
	// The server is away for less than the renew deadline of these two, and
	// for more than that of the third.
	var all []*harness.Scenario
	for _, program := range operators {
		all = append(all, harness.On(t, cp, harness.DeploymentOptions{}, program, lasting...))
	}
	rejoining := harness.On(t, cp, harness.DeploymentOptions{}, harness.DemoOperator, append(slices.Clone(expiring), rejoin)...)
	all = append(all, rejoining)
	var leader *harness.Actor
	for _, s := range all {
		leader = s.Leader("a")
		s.Standby("b")
		s.Churn()
	}

	cp.StopAPIServer()
	leader.Logs("Lease lost")
	rejoining.Must(cp.StartAPIServer(rejoining.Context()))

	for _, s := range all {
		s.Mirror()
		if s != rejoining {
			wantTerms(t, s, 1)
		}
		for _, r := range s.Replicas() {
			if !r.Running() {
				t.Errorf("replica %s of %s has exited", r.Name, s.Program.Name())
			}
		}
		s.Settle()
	}
}
