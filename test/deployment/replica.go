package deployment

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/stepdown/stepdown/test/proxy"
	"github.com/stepdown/stepdown/test/replica"
)

// A Replica is a process and the proxy in front of it.
type Replica struct {
	// Replica is nil until Start.
	*replica.Replica
	Proxy *proxy.Proxy
	// Name is its Client in the record. No two replicas may share one.
	Name string
	// Spec may be changed until Start.
	Spec replica.Spec

	deployment *Deployment
	provenDead time.Time
}

// Add prepares a replica without starting it, so that faults can be put in its
// way first. It logs JSON, serves on free loopback ports and campaigns for
// LeaseName, unless args say otherwise.
func (d *Deployment) Add(name string, program replica.Program, args ...string) (*Replica, error) {
	p, err := proxy.Start(name, d.Account, d.Recorder)
	if err != nil {
		return nil, err
	}
	r := &Replica{Proxy: p, Name: name, deployment: d, Spec: replica.Spec{
		Program: program, Pod: name, Config: p.Config(), Namespace: d.Namespace,
		Args: append([]string{
			"--logging-format=json",
			"--metrics-bind-address=127.0.0.1:0",
			"--health-probe-bind-address=127.0.0.1:0",
			"--leader-elect-resource-name=" + LeaseName,
		}, args...),
	}}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.replicas = append(d.replicas, r)
	return r, nil
}

// Start is Add followed by [Replica.Start].
func (d *Deployment) Start(ctx context.Context, name string, program replica.Program, args ...string) (*Replica, error) {
	r, err := d.Add(name, program, args...)
	if err != nil {
		return nil, err
	}
	return r, r.Start(ctx)
}

// Replicas returns every replica that was added, running or not.
func (d *Deployment) Replicas() []*Replica {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.replicas)
}

// Start starts the process.
func (r *Replica) Start(ctx context.Context) (err error) {
	r.Replica, err = replica.Start(ctx, r.Spec)
	return err
}

// Running reports whether the process has started and not exited.
func (r *Replica) Running() bool { return r.Replica != nil && !r.Exited() }

// Sent matches the replica's requests.
func (r *Replica) Sent(req proxy.Request) bool { return req.Client == r.Name }

// Crash kills a replica that has a state directory, and tells the checker that
// a successor can prove it dead.
func (r *Replica) Crash(ctx context.Context) error {
	if r.Running() {
		if err := r.Signal(syscall.SIGKILL); err != nil {
			return err
		}
	}
	_, err := r.Wait(ctx)
	r.deployment.mu.Lock()
	defer r.deployment.mu.Unlock()
	r.provenDead = time.Now()
	return err
}

// Close kills the process and stops its proxy. It may be called again.
func (r *Replica) Close() (err error) {
	if r.Replica != nil {
		err = r.Replica.Close()
	}
	return errors.Join(err, r.Proxy.Close())
}

// Await is [proxy.Recorder.Wait] for the replica's own requests. It gives up
// soon after the process has exited.
func (r *Replica) Await(ctx context.Context, since time.Time, matches ...proxy.Match) (proxy.Request, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		code, err := r.Wait(ctx)
		if err != nil {
			return
		}
		select {
		case <-ctx.Done():
		case <-time.After(5 * time.Second): // its last request may still be on its way
			cancel(fmt.Errorf("%s exited with code %d", r.Name, code))
		}
	}()
	return r.deployment.Recorder.Wait(ctx, since, append([]proxy.Match{r.Sent}, matches...)...)
}
