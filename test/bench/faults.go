package main

import (
	"context"
	"syscall"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

const delay = 6 * time.Second

// A fault happens to a leader and a standby whose source keeps changing.
type fault struct {
	name string
	args []string
	// inflict returns once no more stale writes can come of the fault.
	inflict func(context.Context, *fleet) error
}

var (
	hungLoop = fault{"a loop that will not stop", []string{"--drain-delay=1h", "--shutdown-timeout=3s"}, terminate}

	faults = []fault{
		{"frozen past expiry, then woken", nil, freeze},
		{"Lease traffic stalled", nil, stallLease},
		{"Lease deleted, its holder cut off for 5 s", nil, deleteLease},
		// No leader can know of this until its watch tells it.
		{"Lease given to another", nil, giveLeaseAway},
		{"a write delayed by 6 s at TERM", nil, delayWrite},
		{"the successor's watches lag by 6 s", nil, lagSuccessor},
		hungLoop,
	}
)

func freeze(ctx context.Context, f *fleet) error {
	if err := f.leader.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	if _, _, err := f.succession(ctx, f.joined); err != nil {
		return err
	}
	if err := f.leader.Signal(syscall.SIGCONT); err != nil {
		return err
	}
	return f.awaitChange(ctx)
}

func stallLease(ctx context.Context, f *fleet) error {
	f.leader.Proxy.Inject(proxy.Stall(), proxy.Lease)
	return f.awaitChange(ctx)
}

// deleteLease holds the leader's Lease traffic up for longer than a standby's poll.
// Otherwise chance would decide who makes the new Lease, and mostly for the leader.
func deleteLease(ctx context.Context, f *fleet) error {
	lift := f.leader.Proxy.Inject(proxy.Stall(), proxy.Lease)
	defer time.AfterFunc(5*time.Second, lift).Stop()
	if err := f.Outsider.CoordinationV1().Leases(f.Namespace).Delete(ctx, harness.LeaseName, metav1.DeleteOptions{}); err != nil {
		return err
	}
	return sleep(ctx, f.timings.LeaseDuration+2*f.timings.RetryPeriod)
}

func giveLeaseAway(ctx context.Context, f *fleet) error {
	_, err := f.Outsider.CoordinationV1().Leases(f.Namespace).
		Patch(ctx, harness.LeaseName, types.MergePatchType, []byte(`{"spec":{"holderIdentity":"stranger"}}`), metav1.PatchOptions{})
	if err == nil {
		_, err = f.leader.Wait(ctx)
	}
	return err
}

func delayWrite(ctx context.Context, f *fleet) error {
	f.leader.Proxy.Inject(proxy.Delay(delay).Once(), f.Copy)
	if _, err := f.leader.Await(ctx, f.joined, proxy.Faulted); err != nil {
		return err
	}
	if err := terminate(ctx, f); err != nil {
		return err
	}
	_, err := f.Recorder.Wait(ctx, f.joined, proxy.Faulted, proxy.Answered)
	return err
}

func lagSuccessor(ctx context.Context, f *fleet) error {
	f.standbys[0].Proxy.Inject(proxy.Lag(delay), proxy.Resource("configmaps"))
	if err := sleep(ctx, delay); err != nil {
		return err
	}
	return terminate(ctx, f)
}

func terminate(ctx context.Context, f *fleet) error {
	if err := f.leader.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	return f.awaitChange(ctx)
}

// awaitChange waits until the leader has exited, with any code, and the standby works.
func (f *fleet) awaitChange(ctx context.Context) error {
	if _, err := f.leader.Wait(ctx); err != nil {
		return err
	}
	_, _, err := f.succession(ctx, f.joined)
	return err
}
