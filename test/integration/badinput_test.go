package integration

import (
	"math"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/loopback"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

func wantShortLines(t *testing.T, r *harness.Actor) {
	t.Helper()
	for _, line := range r.Lines() {
		if len(line.Raw) > 2048 {
			t.Errorf("a log line has %d bytes: %.200s", len(line.Raw), line.Raw)
		}
	}
}

func TestBadUsage(t *testing.T) {
	const s = time.Second
	cases := []struct {
		args []string
		// says holds the cause and the fix.
		says []string
	}{
		{harness.Timings(10*s, 15*s, 2*s), []string{"must exceed the renew deadline", "raise the lease duration"}},
		{harness.Timings(15*s, 10*s, 10*s), []string{"must exceed the retry period", "lower the retry period"}},
		{harness.Timings(15*s, 10*s, -2*s), []string{"negative", "make it positive"}},
		{harness.Timings(10*s+s/2, 10*s, 2*s), []string{"margin", "lower the renew deadline"}},
		{[]string{"--leader-elect-resource-name=Not_A_Name"}, []string{"Not_A_Name", "lower case"}},
		{[]string{"--logging-format=json", "-v=-1"}, []string{`"msg":"Exiting"`, "use 0 or more"}},
		{[]string{"--leader-elect-profile=fast"}, []string{"fast", "single-node"}},
		{[]string{"--shutdown-timeout=-1s"}, []string{"shutdown timeout", "make it positive"}},
		{[]string{"--logging-format=xml"}, []string{"xml", "json"}},
		{[]string{"--no-such-flag"}, []string{"no-such-flag"}},
	}
	forEach(t, operators, nil, func(_ *testing.T, s *harness.Scenario) {
		for i, tc := range cases {
			r := s.Start(string(rune('a'+i)), tc.args...)
			r.Exits(2)
			r.Says(tc.says...)
		}
		s.Never("a request was made despite bad usage", proxy.Not(proxy.From(history.Outsider)))
	})
}

func TestPortInUse(t *testing.T) {
	flags := map[string]string{"metrics": "--metrics-bind-address=", "probes": "--health-probe-bind-address="}
	forEachCase(t, operators, lasting, flags, func(_ *testing.T, s *harness.Scenario, flag string) {
		taken, err := loopback.Listen()
		s.Must(err)
		defer taken.Close()
		a := s.Start("a", flag+taken.Addr().String())
		a.Exits(1)
		a.Says("Exiting", taken.Addr().String(), "in use")
		s.Never("it campaigned", proxy.Lease)
	})
}

func TestBadKubeconfig(t *testing.T) {
	forEach(t, operators, lasting, func(t *testing.T, s *harness.Scenario) {
		dir := t.TempDir()
		s.Must(os.WriteFile(filepath.Join(dir, "malformed"), []byte("clusters: [unclosed"), 0o600))
		for _, name := range []string{"missing", "malformed"} {
			path := filepath.Join(dir, name)
			r := s.Start(name, "--kubeconfig="+path)
			r.Exits(1)
			r.Says("Exiting", path)
			s.Never("it fell back on another kubeconfig", r.Sent)
		}
	})
}

func TestDuplicateGoroutineName(t *testing.T) {
	forEach(t, only(unruly), lasting, func(_ *testing.T, s *harness.Scenario) {
		a := s.Start("a", "--mischief=duplicate")
		a.Exits(1)
		a.Says("Exiting", "mirror", "duplicate name")
		s.Never("it started all the same", a.Sent)
	})
}

func TestRegistrationAfterRun(t *testing.T) {
	forEach(t, only(unruly), lasting, func(_ *testing.T, s *harness.Scenario) {
		a := s.Leader("a", "--mischief=register")
		a.Send(syscall.SIGUSR1)
		a.Exits(1)
		a.Says("Exiting", "latecomer", "register before Run")
		a.Awaits(ever, proxy.Release, proxy.Succeeded)
	})
}

func TestOddLeaseRecordIsWaitedOut(t *testing.T) {
	type record struct {
		spec coordinationv1.LeaseSpec
		wait time.Duration
		says string
	}
	held := func(holder string, renewed time.Time) coordinationv1.LeaseSpec {
		return coordinationv1.LeaseSpec{HolderIdentity: &holder, LeaseDurationSeconds: new(int32(3)), RenewTime: &metav1.MicroTime{Time: renewed}}
	}
	forEachCase(t, operators, expiring, map[string]record{
		"no duration":           {coordinationv1.LeaseSpec{HolderIdentity: new("stranger")}, leaseDuration, "no lease duration"},
		"a 100 kB holder":       {held(strings.Repeat("x", 100_000), time.Now()), 3 * time.Second, "100000 bytes"},
		"renewed long ago":      {held("stranger", time.Now().AddDate(-10, 0, 0)), 3 * time.Second, "stranger"},
		"renewed in the future": {held("stranger", time.Now().AddDate(10, 0, 0)), 3 * time.Second, "stranger"},
	}, func(t *testing.T, s *harness.Scenario, tc record) {
		createLease(s, tc.spec)
		a := s.Leader("a")
		a.Says("Waiting for the lock", tc.says)
		if waited := a.Awaits(ever, proxy.Claim).Arrived.Sub(a.Awaits(ever, proxy.Lease).Arrived); waited < tc.wait {
			t.Errorf("it took the Lease %v after first asking for it, want %v or more", waited, tc.wait)
		}
		s.Settle()
		wantShortLines(t, a)
	})
}

func TestHugeLeaseDurationIsHonoured(t *testing.T) {
	forEach(t, operators, expiring, func(_ *testing.T, s *harness.Scenario) {
		createLease(s, coordinationv1.LeaseSpec{HolderIdentity: new("stranger"), LeaseDurationSeconds: new(int32(math.MaxInt32))})
		a := s.Standby("a")
		a.Says("Waiting for the lock", "stranger", "596523h")
		// With no renewals to see, it reads the Lease once in each retry period.
		for range renewalsPerLease {
			a.Awaits(time.Now(), proxy.Lease, proxy.Verb("get"))
		}
		s.Never("it went by its own lease duration", a.Sent, proxy.Claim)
		patchLease(s, `{"spec":{"holderIdentity":"","leaseDurationSeconds":1}}`)
		s.Settle()
	})
}
