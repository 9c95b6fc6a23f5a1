package integration

import (
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

func TestStepDownOnSignal(t *testing.T) {
	signals := map[string]syscall.Signal{"TERM": syscall.SIGTERM, "INT": syscall.SIGINT}
	forEachCase(t, operators, unhurried, signals, stepDown)
}

func TestStepDownOnContext(t *testing.T) {
	forEach(t, only(unruly), append(slices.Clone(unhurried), "--mischief=cancel"), func(t *testing.T, s *harness.Scenario) {
		stepDown(t, s, syscall.SIGUSR1)
	})
}

func stepDown(t *testing.T, s *harness.Scenario, signal syscall.Signal) {
	a, b := s.Leader("a"), s.Standby("b")
	identity := a.Logs("Lease acquired").Fields["identity"]
	status := proxy.Object(s.Namespace, harness.LeaseName+"-status")
	loops := []string{"mirror"}
	if s.Program != harness.ControllerRuntime {
		loops = append(loops, "status")
		a.Awaits(ever, status, proxy.Write, proxy.Succeeded)
	}
	wantLeading(t, s, a, 1)
	wantLeading(t, s, b, 0)

	a.Send(signal)
	a.Exits(0)
	b.Works()

	release := a.Awaits(ever, proxy.Release, proxy.Succeeded)
	if slices.Contains(loops, "status") {
		writes := s.Recorder.Requests(a.Sent, status, proxy.Write, proxy.Succeeded)
		final := writes[len(writes)-1]
		if leader := final.Stored.ConfigMap.Data["leader"]; leader != "" || !final.Answered.Before(release.Arrived) {
			t.Errorf("the last status names %q and was answered %v before the release", leader, release.Arrived.Sub(final.Answered))
		}
	}
	released := a.Logs("Lease released")
	for _, name := range loops {
		if a.Logs("Goroutine collected", "name", name).Index > released.Index {
			t.Errorf("%s was collected after the release", name)
		}
	}
	a.Logs("Goroutine collected", "role", "server")
	for _, line := range a.Lines()[a.Logs("Shutdown begins").Index:released.Index] {
		if role := line.Fields["role"]; line.Is("Goroutine collected") && (role == "cache" || role == "server") {
			t.Errorf("a %s was collected before the release: %s", role, line.Raw)
		}
	}
	for _, line := range a.Lines() {
		if line.Msg == "" || strings.EqualFold(line.Level, "error") {
			t.Errorf("a clean run logged %s", line.Raw)
		}
	}

	events, err := s.Outsider.CoreV1().Events(s.Namespace).List(s.Context(), metav1.ListOptions{FieldSelector: "reason=LeaderElection"})
	s.Must(err)
	var messages []string
	for _, event := range events.Items {
		messages = append(messages, event.Message)
	}
	for _, want := range []string{identity + " became leader", identity + " stopped leading"} {
		if !slices.Contains(messages, want) {
			t.Errorf("no Event says %q: %q", want, messages)
		}
	}
	s.Settle()
}

func wantLeading(t *testing.T, s *harness.Scenario, r *harness.Actor, want float64) {
	t.Helper()
	got, err := r.Metric(s.Context(), `leader_election_master_status{name="`+harness.LeaseName+`"}`)
	if err != nil || got != want {
		t.Errorf("the master status of %s is %v (%v), want %v", r.Name, got, err, want)
	}
}

func probe(s *harness.Scenario, r *harness.Actor, path string) (ok bool) {
	status, _, err := r.Get(s.Context(), replica.Probes, path)
	s.Must(err)
	return status == http.StatusOK
}

func TestCachesSyncBeforeTheFirstLeaseRequest(t *testing.T) {
	forEach(t, operators, lasting, func(t *testing.T, s *harness.Scenario) {
		const delay = time.Second
		a := s.Add("a")
		sourcesAndCopies := func(r proxy.Request) bool { return strings.Contains(r.URI, "mirror.example.com") }
		a.Proxy.Inject(proxy.DelayAnswer(delay), sourcesAndCopies)
		a.Start()

		first := a.Awaits(ever, proxy.Lease)
		for _, watch := range append(s.Recorder.Requests(proxy.Faulted, proxy.Verb("watch")), a.Awaits(ever, proxy.Faulted, proxy.Answered)) {
			if !proxy.Answered(watch) || first.Arrived.Before(watch.Answered.Add(delay)) {
				t.Errorf("%s came before the answer to %s", first, watch)
			}
		}
		s.Settle()
	})
}

func TestDrainLongerThanTheLease(t *testing.T) {
	forEach(t, operators, expiring, func(t *testing.T, s *harness.Scenario) {
		// The drain ends when its last write is let through, and not by the clock.
		a, b := s.Leader("a", "--drain-delay=10s"), s.Standby("b")
		lift := a.Proxy.Inject(proxy.DelayAnswer(proxy.UntilLifted), s.Copy)
		a.Send(syscall.SIGTERM)
		a.Logs("Shutdown begins")
		a.Works()

		for range renewalsPerLease {
			a.Renews(1)
			wantLeading(t, s, a, 1)
			if probe(s, a, "/readyz") || !probe(s, a, "/healthz") || !probe(s, b, "/readyz") {
				t.Error("want the draining leader healthy and unready, and the standby ready")
			}
		}
		a.Says("Waiting for goroutines", "mirror")
		s.Never("the standby tried for the Lease", b.Sent, proxy.Claim)

		lift()
		a.Exits(0)
		a.Awaits(ever, proxy.Release, proxy.Succeeded)
		s.Settle()
	})
}

func TestHungLoopKeepsTheLease(t *testing.T) {
	forEach(t, operators, expiring, func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a", stubborn, "--shutdown-timeout=2s"), s.Standby("b")
		s.Churn()
		a.Send(syscall.SIGTERM)
		a.Exits(1)
		if stack := a.Logs("Goroutine is stuck", "name", "mirror").Fields["stack"]; !strings.Contains(stack, ".go:") {
			t.Errorf("the stack is %q", stack)
		}
		a.Says("Exiting", "mirror")
		b.Works()
		s.Never("the Lease was released under a running loop", a.Sent, proxy.Release)
		s.Settle()
	})
}

func TestSecondSignalExitsAtOnce(t *testing.T) {
	signals := map[string]syscall.Signal{"TERM": syscall.SIGTERM, "INT": syscall.SIGINT}
	forEachCase(t, operators, lasting, signals, func(_ *testing.T, s *harness.Scenario, second syscall.Signal) {
		a := s.Leader("a", stubborn)
		a.Send(syscall.SIGTERM)
		a.Logs("Shutdown begins")
		a.Send(second)
		a.Exits(128 + int(second))
		a.Says("Exiting", "second signal")
		s.Never("the Lease was released under a running loop", proxy.Release)
	})
}

func TestRepeatedSignalInsideTheDebounceWindow(t *testing.T) {
	forEach(t, only(harness.DemoOperator), lasting, func(_ *testing.T, s *harness.Scenario) {
		a := s.Leader("a", "--signal-debounce=1h")
		lift := a.Proxy.Inject(proxy.Delay(proxy.UntilLifted), s.Copy)
		s.Edit(harness.Source)
		a.Awaits(ever, proxy.Faulted)
		a.Send(syscall.SIGTERM)
		a.Logs("Shutdown begins")
		a.Send(syscall.SIGTERM)
		a.Renews(2)
		lift()
		a.Exits(0)
		a.Awaits(ever, proxy.Release, proxy.Succeeded)
	})
}

func TestStopAStandby(t *testing.T) {
	forEach(t, operators, lasting, func(_ *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		b.Send(syscall.SIGTERM)
		b.Exits(0)
		s.Never("the standby wrote", b.Sent, proxy.Write)
		a.Works()
		s.Settle()
	})
}

func TestStopLeaderAndStandbyTogether(t *testing.T) {
	forEach(t, operators, unhurried, func(_ *testing.T, s *harness.Scenario) {
		s.Leader("a")
		s.Standby("b")
		s.Standby("c")
		s.Settle()
	})
}

func TestStandbyThatWinsWhileStoppingRunsNoLoop(t *testing.T) {
	forEach(t, operators, lasting, func(_ *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		lift := b.Proxy.Inject(proxy.DelayAnswer(proxy.UntilLifted), proxy.Claim)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		b.Awaits(ever, proxy.Claim, proxy.Succeeded)
		s.Edit(harness.Source)

		b.Send(syscall.SIGTERM)
		b.Logs("Shutdown begins")
		lift()
		b.Exits(0)
		b.Awaits(ever, proxy.Release, proxy.Succeeded)
		s.Never("a loop ran after shutdown had begun", b.Sent, proxy.Write, proxy.Resource("configmaps"))
	})
}

func TestStopWhileACacheCannotSync(t *testing.T) {
	faults := map[string]proxy.Fault{"stalled": proxy.Stall(), "throttled": proxy.Throttle(), "reset": proxy.Reset()}
	forEachCase(t, operators, lasting, faults, func(t *testing.T, s *harness.Scenario, fault proxy.Fault) {
		a := s.Add("a")
		a.Proxy.Inject(fault, proxy.Resource("configmaps"))
		a.Start().Awaits(ever, proxy.Faulted)
		if probe(s, a, "/readyz") || !probe(s, a, "/livez") {
			t.Error("want the replica alive and unready")
		}
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		s.Never("it campaigned with a cold cache", proxy.Lease)
	})
}

// Under controller-runtime, a forbidden kind holds up only its own controllers.
func TestForbiddenCacheSaysWhy(t *testing.T) {
	forEach(t, only(harness.DemoOperator), lasting, func(t *testing.T, s *harness.Scenario) {
		powerless, err := harness.ControlPlane().ServiceAccount(s.Context(), s.Namespace, "powerless")
		s.Must(err)
		a := s.Add("a")
		a.Spec.Config.BearerToken = powerless.BearerToken
		a.Start().Says("configmaps", "forbidden")

		status, page, err := a.Get(s.Context(), replica.Probes, "/readyz?verbose")
		if s.Must(err); status == http.StatusOK || strings.Contains(page, "forbidden") {
			t.Errorf("want /readyz to fail and to keep the cause to itself, but it says %d:\n%s", status, page)
		}
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		s.Never("it campaigned with a cold cache", proxy.Lease)
	})
}

func TestFailingLoopStepsDownInOrder(t *testing.T) {
	type failure struct {
		mischief string
		says     []string
	}
	forEachCase(t, only(unruly), unhurried, map[string]failure{
		"error":        {"fail", []string{"Goroutine collected", "mischief", "out of cheese"}},
		"panic":        {"panic", []string{"mischief", "out of cheese", "unruly/", ".go:"}},
		"early return": {"return", []string{"Goroutine collected", "mischief", "before it was asked"}},
	}, func(t *testing.T, s *harness.Scenario, tc failure) {
		a, b := s.Leader("a", "--mischief="+tc.mischief), s.Standby("b")
		a.Send(syscall.SIGUSR1)
		a.Exits(1)
		a.Says(tc.says...)
		a.Says("Exiting", "mischief")
		if a.Logs("Goroutine collected", "name", "mirror").Index > a.Logs("Lease released").Index {
			t.Error("the Lease was released before the other loops were collected")
		}
		b.Works()
		s.Settle()
	})
}
