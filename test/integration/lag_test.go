package integration

import (
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

func deleteConfigMap(s *harness.Scenario, namespace, name string) {
	s.Must(s.Outsider.CoreV1().ConfigMaps(namespace).Delete(s.Context(), name, metav1.DeleteOptions{}))
}

func TestLaggingStandbyWritesNothingOld(t *testing.T) {
	const other = "other"
	forEachCase(t, operators, lasting, map[string]func(*harness.Scenario){
		"updates": func(s *harness.Scenario) { s.Mirror() },
		"a delete": func(s *harness.Scenario) {
			deleteConfigMap(s, s.Namespace, other)
			s.Await(ever, s.Copy, proxy.Verb("delete"), proxy.Succeeded)
		},
		"a create": func(s *harness.Scenario) {
			s.Await(ever, s.Copy, proxy.Succeeded, harness.AtLeast(s.Edit("new")))
		},
	}, func(_ *testing.T, s *harness.Scenario, missed func(*harness.Scenario)) {
		s.Edit(other)
		a := s.Leader("a")
		a.Awaits(ever, proxy.Object(s.Target, other), proxy.Write, proxy.Succeeded)
		b := s.Standby("b")
		// Fresh copies beside old sources look like copies in need of repair.
		lift := b.Proxy.Inject(proxy.Lag(proxy.UntilLifted), proxy.Resource("configmaps"), func(r proxy.Request) bool {
			return r.Namespace == s.Namespace
		})
		missed(s)
		a.Send(syscall.SIGTERM)
		a.Exits(0)

		b.Renews(3)
		s.Never("it wrote before it had caught up", b.Sent, proxy.Write, proxy.Resource("configmaps"))
		lift()
		b.Works()
		s.Settle()
	})
}

func TestLaggingStandbyUnderSteadyChange(t *testing.T) {
	forEach(t, operators, lasting, func(_ *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		b.Proxy.Inject(proxy.Lag(3*time.Second), proxy.Resource("configmaps"))
		s.Churn()
		a.Renews(3)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		b.Works()
		s.Settle()
	})
}

// No event ever tells a cache of a quiet resource that it is up to date.
func TestQuietResourceDoesNotHoldUpTheSuccessor(t *testing.T) {
	forEach(t, operators, lasting, func(_ *testing.T, s *harness.Scenario) {
		a := s.Leader("a")
		a.Send(syscall.SIGTERM)
		a.Exits(0)

		b := s.Add("b")
		letIn := b.Proxy.Inject(proxy.Stall(), proxy.Claim)
		b.Start().Awaits(ever, proxy.Faulted)
		b.Proxy.Inject(proxy.Lag(proxy.UntilLifted), proxy.Resource("configmaps"))
		// The resource moves on, in a namespace that no cache selects.
		createForeign(s, s.Target, "unrelated")
		letIn()
		b.Logs("Phase changed", "phase", "leading")
		s.Settle()
	})
}

func TestStopWhileCatchingUp(t *testing.T) {
	forEach(t, operators, lasting, func(_ *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		b.Proxy.Inject(proxy.Lag(proxy.UntilLifted), proxy.Resource("configmaps"))
		a.Works()
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		b.Logs("Phase changed", "phase", "catching-up")
		b.Send(syscall.SIGTERM)
		b.Exits(0)
		b.Awaits(ever, proxy.Release, proxy.Succeeded)
		s.Never("it wrote before it had caught up", b.Sent, proxy.Write, proxy.Resource("configmaps"))
	})
}
