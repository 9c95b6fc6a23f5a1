package integration

import (
	"context"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

// The checker sees to it that the takeover is not early.
func TestTakeoverAfterKill(t *testing.T) {
	forEach(t, operators, expiring, func(_ *testing.T, s *harness.Scenario) {
		s.Churn()
		a := s.Leader("a")
		s.Standby("b")
		s.Standby("c")
		a.Send(syscall.SIGKILL)
		a.Exits(-1)
		s.Settle()
	})
}

func TestOnlyOneStandbyWinsARelease(t *testing.T) {
	forEach(t, operators, lasting, func(t *testing.T, s *harness.Scenario) {
		a, b, c := s.Leader("a"), s.Standby("b"), s.Standby("c")
		lift := c.Proxy.Inject(proxy.Delay(proxy.UntilLifted), proxy.Claim)
		letB := b.Proxy.Inject(proxy.Delay(proxy.UntilLifted), proxy.Claim)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		c.Awaits(ever, proxy.Faulted)
		letB()
		b.Works()

		lift()
		if late := c.Awaits(ever, proxy.Faulted, proxy.Answered); proxy.Succeeded(late) {
			t.Errorf("the loser's acquisition succeeded too: %s", late)
		}
		b.Works()
		s.Settle()
	})
}

func TestHandoverWithAStockElector(t *testing.T) {
	forEach(t, operators, lasting, func(_ *testing.T, s *harness.Scenario) {
		stop := runStockElector(s, "old")
		s.Await(ever, proxy.From("old"), proxy.Claim, proxy.Succeeded)
		a := s.Standby("a")
		stop()
		a.Works()

		stop = runStockElector(s, "rolled-back")
		s.Await(ever, proxy.From("rolled-back"), proxy.Lease, proxy.Succeeded)
		a.Renews(2)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		s.Await(ever, proxy.From("rolled-back"), proxy.Claim, proxy.Succeeded)

		s.Standby("b")
		stop()
		s.Settle()
	})
}

// runStockElector runs client-go's elector in this process, behind a proxy of
// its own. Stopping it releases the Lease.
func runStockElector(s *harness.Scenario, name string) (stop func()) {
	client, err := kubernetes.NewForConfig(s.Add(name).Proxy.Config())
	s.Must(err)
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock: &resourcelock.LeaseLock{
			LeaseMeta:  metav1.ObjectMeta{Namespace: s.Namespace, Name: harness.LeaseName},
			Client:     client.CoordinationV1(),
			LockConfig: resourcelock.ResourceLockConfig{Identity: name},
		},
		LeaseDuration: 10 * time.Minute, RenewDeadline: time.Minute, RetryPeriod: 500 * time.Millisecond,
		ReleaseOnCancel: true,
		Callbacks:       leaderelection.LeaderCallbacks{OnStartedLeading: func(context.Context) {}, OnStoppedLeading: func() {}},
	})
	s.Must(err)
	ctx, cancel := context.WithCancel(klog.NewContext(s.Context(), klog.Logger{}))
	var running sync.WaitGroup
	running.Go(func() { elector.Run(ctx) })
	return func() {
		// Its release is tried only once, and would conflict with a renewal under way.
		s.Await(time.Now(), proxy.From(name), proxy.Claim, proxy.Succeeded)
		cancel()
		running.Wait()
	}
}

func TestRoleWithoutWatch(t *testing.T) {
	t.Parallel()
	for _, program := range operators {
		t.Run(program.Name(), func(t *testing.T) {
			t.Parallel()
			harness.Pace(t)
			s := harness.On(t, harness.ControlPlane(), harness.DeploymentOptions{LeaseVerbs: []string{"get", "create", "update"}}, program, lasting...)
			a, b := s.Leader("a"), s.Standby("b")
			a.Renews(3)
			a.Send(syscall.SIGTERM)
			a.Exits(0)
			b.Works()
			s.Settle()
			if n := strings.Count(b.Output(), "so it is polled"); n != 1 {
				t.Errorf("the standby said %d times that it polls, want once", n)
			}
		})
	}
}

func TestSilentLeaseWatch(t *testing.T) {
	forEach(t, operators, lasting, func(_ *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		b.Proxy.Inject(proxy.Lag(proxy.UntilLifted), proxy.Lease)
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		b.Works()
		s.Settle()
	})
}

func TestStandbyThatHearsNothingCannotTakeALiveLease(t *testing.T) {
	forEach(t, operators, expiring, func(t *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		b.Proxy.Inject(proxy.Stall(), proxy.Lease, proxy.Not(proxy.Write))
		if attempt := b.Awaits(ever, proxy.Claim, proxy.Answered); proxy.Succeeded(attempt) {
			t.Errorf("an acquisition from an outdated record succeeded: %s", attempt)
		}
		a.Works()
		s.Settle()
	})
}
