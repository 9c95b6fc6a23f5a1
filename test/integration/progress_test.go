package integration

import (
	"context"
	"net/http"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

func wantMetric(t *testing.T, s *harness.Scenario, r *harness.Actor, name string, want float64) {
	t.Helper()
	got, err := r.Metric(s.Context(), name)
	s.Must(err)
	if got != want {
		t.Errorf("%s of %s is %v, want %v", name, r.Name, got, want)
	}
}

func TestBrokenDataConnectionsAreReplaced(t *testing.T) {
	timings := harness.Timings(20*time.Second, 18*time.Second, time.Second)
	forEach(t, only(harness.DemoOperator), timings, func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		for _, r := range []*harness.Actor{a, b} {
			r.Awaits(ever, proxy.ConnectionCheck, proxy.Succeeded)
			r.Proxy.Inject(proxy.Stall(), r.Proxy.OpenConnections())
		}
		a.Works()
		for _, r := range []*harness.Actor{a, b} {
			r.Says("replacing a data connection")
			wantMetric(t, s, r, "stepdown_data_connections_replaced_total", 1)
		}
		wantMetric(t, s, a, "stepdown_lease_losses_total", 0)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		b.Works()
		s.Settle()
	})
}

func TestAStandbyWithoutAccessSaysSo(t *testing.T) {
	type revocation struct {
		revoke func(context.Context, *harness.Scenario) error
		cause  string
	}
	forEachCase(t, only(harness.DemoOperator), expiring, map[string]revocation{
		"its token is revoked": {func(ctx context.Context, s *harness.Scenario) error {
			return s.Outsider.CoreV1().ServiceAccounts(s.Namespace).Delete(ctx, "operator", metav1.DeleteOptions{})
		}, "rejects its credentials"},
		"its Role is unbound": {func(ctx context.Context, s *harness.Scenario) error {
			return s.Outsider.RbacV1().RoleBindings(s.Namespace).Delete(ctx, s.Namespace, metav1.DeleteOptions{})
		}, "not allowed to update the Lease"},
	}, func(t *testing.T, s *harness.Scenario, tc revocation) {
		// The leader has an account of its own, so that it goes on renewing.
		restricted := s.Account
		s.Account = s.ControlPlane.Config()
		s.Leader("a")
		s.Account = restricted
		b := s.Standby("b")
		wantMetric(t, s, b, "stepdown_lease_can_campaign", 1)

		s.Must(tc.revoke(s.Context(), s))
		b.Says("cannot campaign", tc.cause)
		wantMetric(t, s, b, "stepdown_lease_can_campaign", 0)
		for _, probe := range []string{"/healthz", "/readyz"} {
			if status, body, err := b.Get(s.Context(), replica.Probes, probe); status != http.StatusOK {
				t.Errorf("%s answered %d %q (%v), although a restart would not help", probe, status, body, err)
			}
		}
	})
}
