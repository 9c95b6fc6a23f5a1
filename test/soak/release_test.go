//go:build soak

package soak

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

func TestEarlierReleasesShareTheLeaseAndTheStateDirectory(t *testing.T) {
	for _, release := range []harness.Release{harness.FirstRelease, harness.LastRelease} {
		t.Run(string(release), func(t *testing.T) { shareWith(t, release) })
	}
}

// The Lease lasts longer than a step may take, so no takeover here is an expiry.
func shareWith(t *testing.T, release harness.Release) {
	previous, err := release.Program(t.Context(), harness.DemoOperator)
	if err != nil {
		t.Fatal(err)
	}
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

	for direction, p := range map[string]struct{ from, to harness.Program }{
		"upgrade": {previous, harness.DemoOperator}, "downgrade": {harness.DemoOperator, previous},
	} {
		t.Run(direction+" by a release", func(t *testing.T) {
			s, add := scenario(t)
			leader := add(p.from).Start()
			leader.Works()
			standby := add(p.to).Start()
			standby.Awaits(time.Time{}, proxy.Lease, proxy.Verb("watch"), proxy.Answered)
			leader.Send(syscall.SIGTERM)
			standby.Works()
			leader.Exits(0)
			s.Settle()
		})

		// The first release neither shortens a claim nor reads the kubelet's reports.
		if release == harness.FirstRelease && p.to == previous {
			continue
		}
		t.Run(direction+" by a restart that hands over to a standby of the other release", func(t *testing.T) {
			s, add := scenario(t)
			stateDir := "--leader-elect-state-dir=" + t.TempDir()
			first := add(p.from, stateDir).Start()
			first.Works()
			standby := add(p.from).Start()
			standby.Awaits(time.Time{}, proxy.Lease, proxy.Verb("watch"), proxy.Answered)
			first.Crash()

			// It only shortens the claim, and neither releases it nor campaigns.
			restarted := add(p.to, stateDir)
			restarted.Proxy.Inject(proxy.Stall(), proxy.Resource("configmaps"))
			restarted.Proxy.Inject(proxy.Stall(), proxy.Release)
			restarted.Start()
			standby.Works()
			restarted.Crash()
			s.Settle()
		})

		if release == harness.FirstRelease {
			continue
		}
		t.Run(direction+" on the kubelet's report", func(t *testing.T) {
			s, add := scenario(t)
			kubelet := leadInAPod(s, add(p.from, harness.WatchHolderPod))
			standby := add(p.to, harness.WatchHolderPod).Start()
			standby.Awaits(time.Time{}, proxy.Resource("pods"), proxy.Verb("watch"), proxy.Succeeded)
			kubelet.Kill()
			report(s, kubelet)
			standby.Works()
			s.Settle()
		})
	}

	if release != harness.FirstRelease {
		return
	}
	t.Run("the annotation that it leaves in place proves nothing", func(t *testing.T) {
		s, add := scenario(t)
		stateDir := "--leader-elect-state-dir=" + t.TempDir()
		kubelet := leadInAPod(s, add(harness.DemoOperator, stateDir, harness.WatchHolderPod))
		kubelet.Kill()
		holder := add(previous, stateDir)
		s.Must(kubelet.Start(holder.Replica))
		report(s, kubelet)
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

// leadInAPod starts a replica in a new Pod, and waits until the Lease names its container.
func leadInAPod(s *harness.Scenario, r *harness.Actor) *harness.Kubelet {
	s.Must(s.AllowWatchingPods(s.Context()))
	kubelet, err := s.NewKubelet(s.Context(), "pod", harness.PodOptions{})
	s.Must(err)
	s.Must(kubelet.Start(r.Replica))
	report(s, kubelet)
	s.Must(harness.AwaitNamed(s.Context(), r.Replica, kubelet.ContainerID()))
	harness.AwaitNextSecond()
	return kubelet
}

func report(s *harness.Scenario, kubelet *harness.Kubelet) {
	_, err := kubelet.Report(s.Context())
	s.Must(err)
}
