package production

import (
	"encoding/json"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

type lifecycleView struct {
	Phase string
	Lease struct {
		Holder           string
		Leading          bool
		RemainingSeconds float64
	}
	Goroutines []struct {
		Name, Role, State string
		AgeSeconds        float64
	}
}

// lookInside also gives each goroutine as "name role state".
func lookInside(t *testing.T, r *harness.Actor) (view lifecycleView, goroutines []string) {
	t.Helper()
	must(t, json.Unmarshal([]byte(page(t, r, "/debug/lifecycle?format=json")), &view))
	for _, g := range view.Goroutines {
		if goroutines = append(goroutines, g.Name+" "+g.Role+" "+g.State); g.AgeSeconds <= 0 {
			t.Errorf("%s is %v seconds old", g.Name, g.AgeSeconds)
		}
	}
	return view, goroutines
}

func TestDebugPage(t *testing.T) {
	s := parallel(t, lasting...)
	a, b := s.Leader("a", "--drain-delay=1h"), s.Standby("b")
	holder := a.Logs("Lease acquired").Fields["identity"]

	view, goroutines := lookInside(t, a)
	if l := view.Lease; view.Phase != "leading" || !l.Leading || l.Holder != holder || l.RemainingSeconds <= 0 || l.RemainingSeconds >= longLease.Seconds() {
		t.Errorf("the leader shows %+v", view)
	}
	contains(t, strings.Join(goroutines, "\n"), "metrics server running", "configmaps cache running", "mirror write-loop running", "mirror/worker-")
	contains(t, strings.Join(strings.Fields(page(t, a, "/debug/lifecycle")), " "), "Phase: leading", "Holder: "+holder, "Term left: ", "mirror write-loop running")

	view, goroutines = lookInside(t, b)
	if view.Phase != "standby" || view.Lease.Leading || view.Lease.Holder != holder || strings.Contains(strings.Join(goroutines, " "), "write-loop") {
		t.Errorf("the standby shows %+v", view)
	}

	a.Send(syscall.SIGTERM)
	a.Logs("Goroutine collected", "name", "status")
	if view, goroutines = lookInside(t, a); view.Phase != "stopping" || !view.Lease.Leading || !slices.Contains(goroutines, "mirror write-loop stopping") {
		t.Errorf("during the drain it shows %+v", view)
	}
	fetch(t, a, replica.Metrics, "/debug/pprof/", 404)
}

// Otherwise an outage would restart every replica, and take them out of their Service.
func TestProbesPassWhileTheServerIsAway(t *testing.T) {
	s := parallel(t, lasting...)
	for _, r := range []*harness.Actor{s.Leader("a"), s.Standby("b")} {
		r.Proxy.Refuse()
		r.Says("connection refused")
		contains(t, fetch(t, r, replica.Probes, "/healthz?verbose", 200), "[+]elector ok", "[+]lifecycle ok")
		probe(t, r, "/readyz", 200)
	}
}
