// Command demo runs two demo operators on a real API server, sends TERM to the
// leader, and prints one timeline of the handover, from the replicas' logs and
// from the requests that reached the server.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/process"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

func main() {
	process.Main("demo", func(ctx context.Context) error { return run(ctx, os.Stdout) })
}

func run(ctx context.Context, out io.Writer) (err error) {
	fmt.Fprintln(out, "Building the demo operator")
	if _, err := harness.DemoOperator.Build(ctx); err != nil {
		return err
	}
	fmt.Fprintln(out, "Starting etcd and kube-apiserver on loopback")
	cp, err := harness.StartControlPlane(ctx, controlplane.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cp.Stop()) }()

	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	d, err := harness.NewDeployment(ctx, cp, harness.DeploymentOptions{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()

	h := handover{Deployment: d}
	for _, step := range []func(context.Context, io.Writer) error{h.startLeader, h.startStandby, h.stepDown} {
		if err := step(ctx, out); err != nil {
			for _, r := range d.Replicas() {
				if r.Started() {
					err = fmt.Errorf("%w\nthe log of %s:\n%s", err, r.Name, r.Output())
				}
			}
			return err
		}
	}
	h.print(out)
	return d.History().Check()
}

// A handover holds the two replicas, and the moments that the timeline needs.
type handover struct {
	*harness.Deployment
	leader, standby *replica.Replica
	signalled       time.Time
	firstWrite      proxy.Request
}

func (h *handover) startLeader(ctx context.Context, out io.Writer) (err error) {
	if _, err := h.Edit(ctx, harness.Source); err != nil {
		return err
	}
	if h.leader, err = h.Start(ctx, "a", harness.DemoOperator); err != nil {
		return err
	}
	if _, err := h.leader.Await(ctx, time.Time{}, h.Copy, proxy.Succeeded); err != nil {
		return err
	}
	fmt.Fprintf(out, "Replica a leads, and has mirrored the ConfigMap %s/%s into %s\n", h.Namespace, harness.Source, h.Target)
	return nil
}

func (h *handover) startStandby(ctx context.Context, out io.Writer) (err error) {
	if h.standby, err = h.Start(ctx, "b", harness.DemoOperator); err != nil {
		return err
	}
	if _, err := h.standby.WaitLog(ctx, "Waiting for the lock"); err != nil {
		return err
	}
	if _, err := h.standby.Await(ctx, time.Time{}, proxy.Lease, proxy.Verb("watch"), proxy.Answered); err != nil {
		return err
	}
	fmt.Fprintln(out, "Replica b has warm caches, and watches the Lease")
	// Wait for a renewal, so that both replicas are idle, as they are before a real rollout.
	_, err = h.leader.Await(ctx, time.Now(), proxy.Claim, proxy.Succeeded)
	return err
}

func (h *handover) stepDown(ctx context.Context, out io.Writer) error {
	fmt.Fprintln(out, "The ConfigMap changes, unseen by a, so that b will find work waiting. Then a is sent TERM")
	h.leader.Proxy.Inject(proxy.Lag(proxy.UntilLifted), proxy.Resource("configmaps"))
	if _, err := h.Edit(ctx, harness.Source); err != nil {
		return err
	}

	h.signalled = time.Now()
	err := h.leader.Signal(syscall.SIGTERM)
	if err != nil {
		return err
	}
	if h.firstWrite, err = h.standby.Await(ctx, h.signalled, h.Copy, proxy.Succeeded); err != nil {
		return err
	}
	code, err := h.leader.Wait(ctx)
	if err == nil && code != 0 {
		return fmt.Errorf("the leader exited with code %d", code)
	}
	return err
}
