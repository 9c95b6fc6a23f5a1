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

	"github.com/stepdown/stepdown/test/controlplane"
	"github.com/stepdown/stepdown/test/deployment"
	"github.com/stepdown/stepdown/test/internal/command"
	"github.com/stepdown/stepdown/test/proxy"
	"github.com/stepdown/stepdown/test/replica"
)

func main() {
	command.Main("demo", func(ctx context.Context) error { return run(ctx, os.Stdout) })
}

func run(ctx context.Context, out io.Writer) (err error) {
	fmt.Fprintln(out, "Building the demo operator")
	if _, err := replica.DemoOperator.Build(ctx); err != nil {
		return err
	}
	fmt.Fprintln(out, "Starting etcd and kube-apiserver on loopback")
	cp, err := controlplane.Start(ctx, controlplane.Options{Progress: out})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cp.Stop()) }()

	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	d, err := deployment.New(ctx, cp, deployment.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()

	h := handover{Deployment: d}
	for _, step := range []func(context.Context, io.Writer) error{h.startLeader, h.startStandby, h.stepDown} {
		if err := step(ctx, out); err != nil {
			for _, r := range d.Replicas() {
				if r.Replica != nil {
					err = fmt.Errorf("%w\nthe log of %s:\n%s", err, r.Name, r.Output())
				}
			}
			return err
		}
	}
	h.print(out)
	return d.History().Check()
}

// A handover is the story, and what was seen of it.
type handover struct {
	*deployment.Deployment
	leader, standby *deployment.Replica
	signalled       time.Time
	firstWrite      proxy.Request
}

func (h *handover) startLeader(ctx context.Context, out io.Writer) (err error) {
	if _, err := h.Edit(ctx, deployment.Source); err != nil {
		return err
	}
	if h.leader, err = h.Start(ctx, "a", replica.DemoOperator); err != nil {
		return err
	}
	if _, err := h.leader.Await(ctx, time.Time{}, h.Copy, proxy.Succeeded); err != nil {
		return err
	}
	fmt.Fprintf(out, "Replica a leads, and has mirrored the ConfigMap %s/%s into %s\n", h.Namespace, deployment.Source, h.Target)
	return nil
}

func (h *handover) startStandby(ctx context.Context, out io.Writer) (err error) {
	if h.standby, err = h.Start(ctx, "b", replica.DemoOperator); err != nil {
		return err
	}
	if _, err := h.standby.WaitLog(ctx, "Waiting for the lock"); err != nil {
		return err
	}
	if _, err := h.standby.Await(ctx, time.Time{}, proxy.Lease, proxy.Verb("watch"), proxy.Answered); err != nil {
		return err
	}
	fmt.Fprintln(out, "Replica b has warm caches, and watches the Lease")
	// A renewal finds both replicas settled, as they are before a real rollout.
	_, err = h.leader.Await(ctx, time.Now(), proxy.Claim, proxy.Succeeded)
	return err
}

func (h *handover) stepDown(ctx context.Context, out io.Writer) error {
	fmt.Fprintln(out, "The ConfigMap changes, unseen by a, so that b will find work waiting. Then a is sent TERM")
	h.leader.Proxy.Inject(proxy.Lag(proxy.UntilLifted), proxy.Resource("configmaps"))
	if _, err := h.Edit(ctx, deployment.Source); err != nil {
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
