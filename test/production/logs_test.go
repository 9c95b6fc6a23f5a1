package production

import (
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

func expectOnlyJSON(t *testing.T, r *harness.Actor) {
	t.Helper()
	for _, line := range r.Lines() {
		if _, named := line.Fields["logger"]; !named || line.Time.IsZero() || line.Level == "" || line.Msg == "" {
			t.Errorf("not a JSON object with a time, a level, a logger and a message: %.300s", line.Raw)
		}
	}
}

// expectVersionAtBothEnds needs a run that collected its goroutines. Those that
// are left behind at a timeout can log until the very end.
func expectVersionAtBothEnds(t *testing.T, r *harness.Actor) {
	t.Helper()
	lines := r.Lines()
	if first, last := lines[0], lines[len(lines)-1]; first.Msg != "Starting" || last.Msg != "Exiting" || last.Fields["version"] != first.Fields["version"] {
		t.Errorf("the version is not in both of:\n%s\n%s", first.Raw, last.Raw)
	}
}

func TestEveryLogLineIsJSON(t *testing.T) {
	// At level 9, client-go's tracing of connections has a data race of its own.
	s := parallel(t, append(slices.Clone(lasting), "-v=8", "--metrics-secure", "--drain-delay=1h", "--shutdown-timeout=2s")...)
	grant(t, s.Namespace, mayReview...)
	a := s.Add("a")
	a.Proxy.Inject(proxy.Throttle().Once(), s.Copy)
	a.Start().Works()
	a.Says("Got a Retry-After response") // client-go's

	_, _, _ = a.Get(s.Context(), replica.Metrics, "/metrics") // without TLS
	a.Says("TLS handshake error")                             // net/http's

	const token = "a-token-that-must-not-be-logged"
	if code, _ := (scraper{token: token}).get(t, a.Replica, "/metrics"); code != 401 {
		t.Errorf("got %d, want 401", code)
	}

	a.Send(syscall.SIGTERM)
	a.Exits(1)
	contains(t, a.Logs("Goroutine is stuck", "name", "mirror").Fields["stack"], "\n", "misbehave")
	expectOnlyJSON(t, a)
	if output := a.Output(); strings.Contains(output, token) || strings.Contains(output, s.Account.BearerToken) {
		t.Error("a token is in the log")
	}
}

func TestAFailedStartIsJSON(t *testing.T) {
	a := parallel(t, "--metrics-secure", "--metrics-cert-path="+t.TempDir()).Start("a")
	a.Exits(1)
	contains(t, a.Logs("Exiting").Fields["err"], "tls.crt")
	expectOnlyJSON(t, a)
	expectVersionAtBothEnds(t, a)
}

func TestTextIsKlogsOwnFormat(t *testing.T) {
	s := parallel(t, append(slices.Clone(lasting), "--logging-format=text")...)
	a := s.Leader("a")
	end(a, syscall.SIGTERM)
	contains(t, a.Output(), `] "Lease released"`)
	for _, line := range a.Lines() {
		if !strings.HasPrefix(line.Raw, "I") {
			t.Errorf("a clean run logged: %s", line.Raw)
		}
	}
}
