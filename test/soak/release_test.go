//go:build soak

package soak

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

// previousRelease is the commit that this release must share a Lease with.
const previousRelease = "bfaa975"

// buildPreviousRelease needs the repository's history, which `make test` does not.
func buildPreviousRelease(t *testing.T) harness.Program {
	dir := t.TempDir()
	archive := filepath.Join(dir, "release.tar")
	if output, err := exec.CommandContext(t.Context(), "git", "-C", "../..", "archive", "--output", archive, previousRelease).CombinedOutput(); err != nil {
		t.Fatalf("this checkout lacks commit %s, so clone the repository with its history: %v: %s", previousRelease, err, output)
	}
	if output, err := exec.CommandContext(t.Context(), "tar", "-xf", archive, "-C", dir).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	program := harness.Program(filepath.Join(dir, string(harness.DemoOperator)))
	if _, err := program.Build(t.Context()); err != nil {
		t.Fatal(err)
	}
	return program
}

// The Lease lasts longer than a step may take, so no takeover here is an expiry.
func TestPreviousReleaseSharesTheLeaseAndTheStateDirectory(t *testing.T) {
	previous := buildPreviousRelease(t)
	scenario := func(t *testing.T) (*harness.Scenario, func(harness.Program, ...string) *harness.Actor) {
		s := harness.New(t, harness.DemoOperator, harness.Timings(10*time.Minute, 9*time.Minute, time.Second)...)
		return s, func(program harness.Program, args ...string) *harness.Actor {
			s.Program = program
			return s.Add(fmt.Sprint("replica-", len(s.Replicas())), args...)
		}
	}

	t.Run("each restarts in the place of the other", func(t *testing.T) {
		s, add := scenario(t)
		stateDir := "--leader-elect-state-dir=" + t.TempDir()
		for _, program := range []harness.Program{previous, harness.DemoOperator, previous} {
			r := add(program, stateDir).Start()
			r.Works()
			r.Crash()
		}
		add(harness.DemoOperator, stateDir).Start()
		s.Settle()
	})

	t.Run("a restart hands over to a standby of the previous release", func(t *testing.T) {
		s, add := scenario(t)
		stateDir := "--leader-elect-state-dir=" + t.TempDir()
		first := add(previous, stateDir).Start()
		first.Works()
		standby := add(previous).Start()
		standby.Logs("Waiting for the lock")
		first.Crash()

		// It only shortens the claim, and neither releases it nor campaigns.
		restarted := add(harness.DemoOperator, stateDir)
		restarted.Proxy.Inject(proxy.Stall(), proxy.Resource("configmaps"))
		restarted.Proxy.Inject(proxy.Stall(), proxy.Release)
		restarted.Start()
		standby.Works()
		restarted.Crash()
		s.Settle()
	})

	t.Run("the annotation that the previous release leaves in place proves nothing", func(t *testing.T) {
		s, add := scenario(t)
		s.Must(s.AllowWatchingPods(s.Context()))
		kubelet, err := s.NewKubelet(s.Context(), "pod", harness.PodOptions{})
		s.Must(err)
		stateDir := "--leader-elect-state-dir=" + t.TempDir()
		first := add(harness.DemoOperator, stateDir, harness.WatchHolderPod)
		s.Must(kubelet.Start(first.Replica))
		_, err = kubelet.Report(s.Context())
		s.Must(err)
		s.Must(harness.AwaitNamed(s.Context(), first.Replica, kubelet.ContainerID()))
		harness.AwaitNextSecond()
		kubelet.Kill()
		holder := add(previous, stateDir)
		s.Must(kubelet.Start(holder.Replica))
		_, err = kubelet.Report(s.Context())
		s.Must(err)
		holder.Works()

		standby := add(harness.DemoOperator, harness.WatchHolderPod).Start()
		standby.Says("left by an earlier holder")
		holder.Renews(2)
		s.Never("the standby tried for the Lease", standby.Sent, proxy.Claim)

		// Then the Lease is released from each to the other.
		holder.Send(syscall.SIGTERM)
		standby.Works()
		holder.Exits(0)
		last := add(previous).Start()
		last.Logs("Waiting for the lock")
		standby.Send(syscall.SIGTERM)
		last.Works()
		standby.Exits(0)
		last.Send(syscall.SIGTERM)
		last.Exits(0)
	})
}
