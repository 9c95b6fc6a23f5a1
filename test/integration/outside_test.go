package integration

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/test/harness"
)

const provisioner harness.Program = "examples/provisioner"

// A cloud is a scenario of the provisioner, with the service that it calls.
type cloud struct {
	*harness.Scenario
	*harness.Outside
	t *testing.T
	// attach makes the replicas' command, and a child of it, run until they are stopped.
	attach bool
}

func inCloud(t *testing.T, args []string, test func(*testing.T, *cloud)) {
	forEach(t, only(provisioner), args, func(t *testing.T, s *harness.Scenario) {
		test(t, &cloud{Scenario: s, Outside: s.Outside(), t: t})
	})
}

// pair returns a leader that is in the middle of its first call, which takes d, and a standby.
func (c *cloud) pair(d time.Duration, args ...string) (leader, standby *harness.Actor) {
	start := func(name string) *harness.Actor {
		args := append(slices.Clone(args), "--cloud="+c.URL(name))
		if c.attach {
			args = append(args, "--format="+c.attachingScript(name))
		}
		return c.Start(name, args...)
	}
	leader = start("a")
	leader.Awaits(ever, proxy.Claim, proxy.Succeeded)
	standby = start("b")
	standby.Awaits(ever, proxy.Lease, proxy.Verb("watch"), proxy.Answered)
	c.Take(d)
	c.addDisk()
	c.Outside.Await("a")
	c.Take(0)
	return leader, standby
}

func (c *cloud) addDisk() {
	disk := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "disk-", Labels: map[string]string{"example.com/disk": ""}}}
	_, err := c.ControlPlane.Client().CoreV1().ConfigMaps(c.Namespace).Create(c.Context(), disk, metav1.CreateOptions{})
	c.Must(err)
}

// attachingScript returns a program whose child ignores TERM, and holds a call open for as
// long as it lives.
func (c *cloud) attachingScript(replica string) string {
	service, err := url.Parse(c.URL(replica))
	c.Must(err)
	path := filepath.Join(c.t.TempDir(), "format")
	// A file that this process writes could be open in a child that it is just starting, and
	// could then not be executed.
	write := exec.Command("install", "/dev/stdin", path)
	write.Stdin = strings.NewReader(fmt.Sprintf(`#!/usr/bin/env bash
(trap '' TERM; exec 3<>/dev/tcp/%s/%s; printf 'GET %s/attached HTTP/1.0\r\n\r\n' >&3; exec cat <&3) &
wait
`, service.Hostname(), service.Port(), service.Path))
	c.Must(write.Run())
	return path
}

func attached(call harness.Call) bool { return call.Path == "attached" }

func TestTheReleaseWaitsForAnOutsideCall(t *testing.T) {
	inCloud(t, lasting, func(_ *testing.T, c *cloud) {
		a, _ := c.pair(3 * time.Second)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		c.Outside.Await("b")
	})
}

// An ending ends a leader's term without a release.
type ending struct {
	args []string
	end  func(a *harness.Actor)
}

var endings = map[string]ending{
	"a second TERM": {end: func(a *harness.Actor) {
		a.Send(syscall.SIGTERM)
		a.Logs("Shutdown begins")
		a.Send(syscall.SIGTERM)
	}},
	"KILL":                 {end: func(a *harness.Actor) { a.Send(syscall.SIGKILL) }},
	"the shutdown timeout": {[]string{"--shutdown-timeout=1s"}, func(a *harness.Actor) { a.Send(syscall.SIGTERM) }},
	"a partition":          {end: func(a *harness.Actor) { a.Proxy.Inject(proxy.Stall(), proxy.Lease) }},
	"a rejoin":             {[]string{"--leader-elect-rejoin"}, func(a *harness.Actor) { a.Proxy.Inject(proxy.Stall(), proxy.Lease) }},
}

// The call goes on without its caller, and the command would run for ever.
func TestNothingOfTheLeaderRunsWhenTheLeaseExpires(t *testing.T) {
	t.Parallel()
	for name, e := range endings {
		t.Run(name, func(t *testing.T) {
			inCloud(t, expiring, func(_ *testing.T, c *cloud) {
				c.attach = true
				a, _ := c.pair(0, e.args...)
				c.Outside.Await("a", attached)
				c.Take(4 * time.Second)
				c.addDisk()
				c.Outside.Await("a", func(call harness.Call) bool { return !attached(call) && call.Ended.IsZero() })
				c.Take(0)

				e.end(a)
				c.Outside.Await("b")
				c.Never("the Lease was released under work that was cut off", a.Sent, proxy.Release)
			})
		})
	}
}

func TestALeaderThatWakesUpMakesNoOutsideCall(t *testing.T) {
	inCloud(t, expiring, func(_ *testing.T, c *cloud) {
		a, _ := c.pair(0)
		a.Send(syscall.SIGSTOP)
		c.addDisk() // which it will hear of when it wakes up
		c.Outside.Await("b")
		a.Send(syscall.SIGCONT)
		a.Exits(1)
	})
}

// holdCopy has a webhook hold the next write of a copy, for limit or until the
// server gives up on it. held is closed when it has arrived, and admitted says whether
// the server was still waiting when it left.
func holdCopy(s *harness.Scenario, limit time.Duration) (held <-chan struct{}, admitted <-chan bool) {
	arrived, left := make(chan struct{}), make(chan bool, 1)
	var armed atomic.Bool
	s.AdmitCopies(func(ctx context.Context, _ admissionv1.Operation, _ *corev1.ConfigMap) *metav1.Status {
		if armed.Swap(false) {
			close(arrived)
			left <- sleep.For(ctx, limit)
		}
		return nil
	})
	armed.Store(true)
	s.Edit(harness.Source)
	return arrived, left
}

// This operator sends no resourceVersion, so nothing else would stop the old write.
func TestAWriteThatAWebhookHoldsCannotOverwriteTheSuccessors(t *testing.T) {
	forEach(t, only(unruly), expiring, func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		held, admitted := holdCopy(s, 2*leaseDuration)
		<-held
		a.Send(syscall.SIGSTOP)
		b.Works()
		if <-admitted {
			t.Error("the server did not give up on the old leader's write")
		}
	})
}

func TestAWriteThatAProxyHasGivenUpOnHoldsTheRelease(t *testing.T) {
	forEach(t, only(unruly), expiring, func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		a.Proxy.Inject(proxy.FailAndDeliver(http.StatusBadGateway, "bad gateway", 0).Once(), s.Copy)
		held, over := holdCopy(s, 3*time.Second)
		<-held
		a.Send(syscall.SIGTERM)
		b.Awaits(ever, proxy.Claim)
		select {
		case <-over:
		default:
			t.Error("the successor took the Lease while the webhook held a write")
		}
		b.Works()
	})
}

// The goroutine writes through a client that the guard knows nothing about.
func TestAStrayGoroutineEndsBeforeTheSuccessorBegins(t *testing.T) {
	forEach(t, only(unruly), lasting, func(t *testing.T, s *harness.Scenario) {
		// It can write between the release and the exit, which is why the successor waits.
		s.Unchecked = true
		a, b := s.Leader("a", "--mischief=stray", "--shutdown-linger=1s", "--metrics-final-scrape=2s"), s.Standby("b")
		a.Send(syscall.SIGUSR1)
		a.Says("around the guard", "PUT")
		if n, err := a.Metric(s.Context(), "stepdown_unguarded_writes_total"); n == 0 {
			t.Errorf("no such write was counted: %v", err)
		}
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		b.Works()
		won := b.Awaits(ever, proxy.Claim, proxy.Succeeded).Arrived
		s.Never("the old leader wrote in its successor's term", a.Sent, proxy.Write, func(r proxy.Request) bool { return r.Arrived.After(won) })
		if n, err := b.Metric(s.Context(), "stepdown_unguarded_writes_total"); n > 0 || err != nil {
			t.Errorf("%v guarded writes were counted as unguarded: %v", n, err)
		}
	})
}
