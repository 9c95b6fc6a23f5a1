package production

import (
	"bufio"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"slices"
	"syscall"
	"testing"

	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

const customized harness.Program = "test/production/customized"

func newCustomized(t *testing.T, args ...string) *harness.Scenario {
	t.Parallel()
	return harness.New(t, customized, slices.Concat(lasting, args)...)
}

func TestAUsersLoggerGetsEveryLine(t *testing.T) {
	s := newCustomized(t, "--metrics-secure", "-v=6")
	a := s.Start("a")
	a.Logs("Lease acquired")
	a.Says("Config loaded from file")                         // client-go's
	_, _, _ = a.Get(s.Context(), replica.Metrics, "/metrics") // without TLS
	a.Says("TLS handshake error")
	end(a, syscall.SIGTERM)

	a.Logs("Starting")
	a.Logs("Exiting")
	for _, line := range a.Lines() {
		if line.Fields["through"] != "slog" {
			t.Errorf("this went another way: %s", line.Raw)
		}
	}
}

func TestAUsersTLSSettingsApply(t *testing.T) {
	a := newCustomized(t, "--metrics-secure").Start("a")
	for version, accepted := range map[uint16]bool{tls.VersionTLS12: false, tls.VersionTLS13: true} {
		config := scraper{}.tlsConfig()
		config.MaxVersion = version
		conn, err := (&tls.Dialer{Config: config}).DialContext(t.Context(), "tcp", metricsAddress(t, a.Replica))
		if err == nil {
			must(t, conn.Close())
		}
		if accepted != (err == nil) {
			t.Errorf("%s: got %v, want it accepted: %t", tls.VersionName(version), err, accepted)
		}
	}
}

func dialWebhook(t *testing.T, r *harness.Actor) (net.Conn, error) {
	return new(net.Dialer).DialContext(t.Context(), "tcp", r.Logs("Listening", "logger", "webhook").Fields["address"])
}

// callWebhook sends the head of a request. finish sends the body, and checks the answer.
func callWebhook(t *testing.T, r *harness.Actor) (finish func()) {
	conn, err := dialWebhook(t, r)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must(t, errorOf(io.WriteString(conn, "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\n\r\n")))
	r.Logs("Reading a request")

	return func() {
		must(t, errorOf(io.WriteString(conn, "admit")))
		resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
		must(t, err)
		defer resp.Body.Close()
		if body, err := io.ReadAll(resp.Body); string(body) != "admit" || err != nil {
			t.Errorf("got %s %q, %v", resp.Status, body, err)
		}
	}
}

func TestAUsersServerFinishesItsRequestsAfterTheHandover(t *testing.T) {
	s := newCustomized(t, "--shutdown-timeout=1h")
	a := s.Start("a")
	a.Logs("Lease acquired")
	b := s.Standby("b")
	callWebhook(t, b)()

	finish := callWebhook(t, a)
	a.Send(syscall.SIGTERM)
	b.Logs("Lease acquired")
	eventually(t, "it has stopped accepting", func(context.Context) bool {
		conn, err := dialWebhook(t, a)
		return err != nil || conn.Close() != nil
	})
	finish()
	a.Exits(0)
}

func TestAUsersServerLingers(t *testing.T) {
	s := newCustomized(t, "--shutdown-linger=1h", "--shutdown-timeout=2h")
	leader := s.Start("leader")
	leader.Logs("Lease acquired")
	replicas := []*harness.Actor{leader, s.Standby("standby")}
	for _, r := range replicas {
		r.Send(syscall.SIGTERM)
		r.Logs("Shutdown begins")
	}
	leader.Renews(3)
	for _, r := range replicas {
		probe(t, r, "/readyz", 500)
		callWebhook(t, r)()
	}
}

func TestAWedgedElectorFailsLiveness(t *testing.T) {
	a := newCustomized(t, append(timings(shortLease), "--hang")...).Start("a")
	a.Logs("Election timings")
	probe(t, a, "/healthz", 200)
	eventually(t, "it is unhealthy", func(ctx context.Context) bool {
		code, _, _ := a.Get(ctx, replica.Probes, "/healthz")
		return code == http.StatusInternalServerError
	})
	contains(t, fetch(t, a, replica.Probes, "/livez", 500), "[-]elector failed", "[+]lifecycle ok")
	a.Says("elector", "ignored its timeout")
	contains(t, page(t, a, "/debug/lifecycle"), "Wedged:")
}
