package production

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

func fetch(t *testing.T, r *harness.Actor, server replica.Server, path string, want int) string {
	t.Helper()
	code, body, err := r.Get(t.Context(), server, path)
	if code != want || err != nil {
		t.Fatalf("%s of %s: got %d %.200q, %v, want %d", path, r.Name, code, body, err, want)
	}
	return body
}

func page(t *testing.T, r *harness.Actor, path string) string {
	t.Helper()
	return fetch(t, r, replica.Metrics, path, 200)
}

func probe(t *testing.T, r *harness.Actor, path string, want int) {
	t.Helper()
	fetch(t, r, replica.Probes, path, want)
}

func TestTheFinalScrapeComesAfterTheHandover(t *testing.T) {
	s := parallel(t, lasting...)
	a, b := s.Leader("a", "--metrics-final-scrape=1h", "--shutdown-timeout=2h"), s.Standby("b")
	page(t, a, "/metrics")
	a.Send(syscall.SIGTERM)
	a.Logs("Waiting for a final scrape")
	b.Works()
	contains(t, page(t, a, "/metrics"), `leader_election_master_status{name="mirror"} 0`,
		`stepdown_goroutines{role="write-loop"} 0`, `stepdown_shutdown_step_seconds{step="release"}`)
	a.Exits(0)
	s.Settle()
}

func TestALeaderLingersBeforeItStepsDown(t *testing.T) {
	s := parallel(t, lasting...)
	a, b := s.Leader("a", "--shutdown-linger=1h", "--shutdown-timeout=2h"), s.Standby("b")
	probe(t, a, "/readyz", 200)
	a.Send(syscall.SIGTERM)
	a.Logs("Shutdown begins")
	a.Renews(2)
	a.Works()
	probe(t, a, "/readyz", 500)
	probe(t, a, "/livez", 200)
	s.Never("the standby took over during the linger", b.Sent, proxy.Claim)
}

func TestTheLastWaitsEndByThemselves(t *testing.T) {
	s := parallel(t, lasting...)
	a := s.Leader("a", "--shutdown-linger=1s", "--metrics-final-scrape=1s")
	sent := a.Send(syscall.SIGTERM)
	a.Exits(0)
	a.Logs("No final scrape came")
	if took := time.Since(sent); took < 2*time.Second {
		t.Errorf("it was gone after %v, before both waits were over", took)
	}
}

func TestAChangedFileRestartsCleanly(t *testing.T) {
	volume, plain := t.TempDir(), filepath.Join(t.TempDir(), "plain")
	project(t, volume, map[string][]byte{"config": []byte("old")})
	s := parallel(t, lasting...)
	a := s.Leader("a", "--restart-on-change="+filepath.Join(volume, "config"), "--restart-on-change="+plain+"-never")
	b := s.Standby("b", "--restart-on-change="+plain)

	project(t, volume, map[string][]byte{"config": []byte("old")})
	a.Renews(3)
	project(t, volume, map[string][]byte{"config": []byte("new")})
	a.Exits(0)
	contains(t, a.Logs("Shutdown begins").Fields["cause"], filepath.Join(volume, "config"))
	b.Works()

	must(t, os.WriteFile(plain, nil, 0o600))
	b.Exits(0)
	s.Leader("c")
	s.Settle()
}
