package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

// container prepares the next container of one Pod, which has the name and the
// state directory of those before it.
func container(s *harness.Scenario, stateDir string) *harness.Actor {
	r := s.Add(fmt.Sprint("container-", len(s.Replicas())), "--leader-elect-state-dir="+stateDir)
	r.Spec.Pod = "pod"
	return r
}

func TestRestartInPlaceThroughACrashLoop(t *testing.T) {
	forEach(t, operators, lasting, func(t *testing.T, s *harness.Scenario) {
		dir := t.TempDir()
		first := container(s, dir).Start()
		first.Works()
		first.Crash()

		// A container also rewrites its predecessor's claim, with a duration of one second.
		ownClaim := func(r proxy.Request) bool { return proxy.Claim(r) && *r.Sent.Lease.Spec.LeaseDurationSeconds > 1 }
		for _, dies := range []struct {
			fault     proxy.Fault
			of, after proxy.Match
		}{
			{proxy.Stall(), proxy.Resource("configmaps"), proxy.Faulted},      // before it campaigns
			{proxy.Stall(), ownClaim, proxy.Faulted},                          // with an identity that never lands
			{proxy.Delay(proxy.UntilLifted), ownClaim, proxy.Faulted},         // with one that lands after its death
			{proxy.DelayAnswer(proxy.UntilLifted), ownClaim, proxy.Succeeded}, // not knowing that it has won
		} {
			r := container(s, dir)
			lift := r.Proxy.Inject(dies.fault, dies.of)
			r.Start().Awaits(ever, dies.of, dies.after)
			r.Crash()
			lift()
		}

		container(s, dir).Start().Works()
		s.Settle()
	})
}

func TestRestartFreesTheLeaseBeforeItsCachesSync(t *testing.T) {
	forEach(t, operators, unhurried, func(t *testing.T, s *harness.Scenario) {
		dir := t.TempDir()
		first := container(s, dir).Start()
		first.Works()
		standby := s.Standby("standby")
		first.Crash()

		restarted, began := container(s, dir), time.Now()
		restarted.Proxy.Inject(proxy.Delay(proxy.UntilLifted), proxy.Resource("configmaps"))
		restarted.Start()
		standby.Works()
		standby.Logs("Handover complete", "cause", "proved-dead")
		if waited := standby.Awaits(ever, proxy.Claim).Arrived.Sub(began); waited < quietPeriod {
			t.Errorf("the standby claimed the Lease %v after the restart, within the quiet period", waited)
		}
		s.Settle()
	})
}

func TestLivePredecessorIsNotReplaced(t *testing.T) {
	forEachCase(t, operators, lasting, map[string]bool{"same state directory": true, "same name only": false},
		func(t *testing.T, s *harness.Scenario, shared bool) {
			dir := t.TempDir()
			first := container(s, dir).Start()
			first.Works()
			first.Send(syscall.SIGSTOP)
			if !shared {
				dir = t.TempDir()
			}
			second := container(s, dir).Start()
			second.Logs("Waiting for the lock")
			first.Send(syscall.SIGCONT)
			first.Renews(2)
			s.Never("it tried for a live predecessor's Lease", second.Sent, proxy.Claim)
			s.Settle()
		})
}

// The checker is not told of the death, so it insists on the wait for expiry.
func TestBadStateFileProvesNothing(t *testing.T) {
	type damage struct {
		do   func(path string) error
		says string
	}
	write := func(content string) func(string) error {
		return func(path string) error { return os.WriteFile(path, []byte(content), 0o600) }
	}
	forEachCase(t, operators, expiring, map[string]damage{
		"empty":   {write(""), "empty"},
		"corrupt": {write(`{"version":1,"identities":["` + strings.Repeat("\xff", 100_000)), "corrupt"},
		// Permissions would not stop root.
		"unwritable": {func(path string) error {
			if err := os.Remove(path); err != nil {
				return err
			}
			return os.MkdirAll(filepath.Join(path, "in-the-way"), 0o700)
		}, "cannot write"},
	}, func(t *testing.T, s *harness.Scenario, tc damage) {
		dir := t.TempDir()
		first := container(s, dir).Start()
		first.Works()
		first.Send(syscall.SIGKILL)
		first.Exits(-1)
		files, _ := filepath.Glob(filepath.Join(dir, "*.json"))
		if len(files) != 1 {
			t.Fatalf("the state files are %q, want one", files)
		}
		s.Must(tc.do(files[0]))

		second := container(s, dir).Start()
		second.Says(tc.says, files[0])
		s.Settle()
		wantShortLines(t, second)
	})
}
