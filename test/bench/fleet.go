package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/bench/peer"
	"github.com/stepdown/stepdown/test/harness"
)

// fleetTimeout bounds the life of a fleet, so that a hang is reported.
const fleetTimeout = 5 * time.Minute

type timings struct {
	profile string
	peer.Timings
}

var (
	kubernetesTimings = timings{"kubernetes", peer.Profiles["kubernetes"]}
	openShiftTimings  = timings{"openshift", peer.Profiles["openshift"]}
)

// A fleet is one contender's replicas in a deployment.
type fleet struct {
	*harness.Deployment
	contender contender
	timings   timings
	args      []string

	leader   *replica.Replica
	standbys []*replica.Replica
	// joined is when the newest standby first asked about the Lease.
	joined time.Time
}

// withFleets gives each of the contenders a deployment of its own, one after the
// other, with a leader at work and that many standbys. It removes them after use.
func (b *bench) withFleets(ctx context.Context, of []contender, t timings, standbys int, args func(contender) []string, use func(context.Context, []*fleet) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, fleetTimeout)
	defer cancel()
	var fleets []*fleet
	defer func() {
		for _, f := range fleets {
			err = errors.Join(err, f.Close())
		}
	}()
	for _, c := range of {
		d, err := harness.NewDeployment(ctx, b.cp, harness.DeploymentOptions{})
		if err != nil {
			return err
		}
		f := &fleet{Deployment: d, contender: c, timings: t, args: args(c)}
		fleets = append(fleets, f)
		if err := f.elect(ctx); err != nil {
			return err
		}
		if err := f.fill(ctx, standbys); err != nil {
			return err
		}
	}
	return use(ctx, fleets)
}

func noArgs(contender) []string { return nil }

func (f *fleet) replicaName(n int) string { return fmt.Sprintf("%s-%d", f.contender.program.Name(), n) }

// start starts a replica. since is a time before its first request.
func (f *fleet) start(ctx context.Context) (r *replica.Replica, since time.Time, err error) {
	args := slices.Concat([]string{"--leader-elect-profile=" + f.timings.profile}, strings.Fields(f.contender.flags), f.args)
	if r, err = f.Add(ctx, f.replicaName(len(f.Replicas())), f.contender.program, args...); err != nil {
		return nil, since, err
	}
	since = time.Now()
	return r, since, r.Start()
}

// elect starts the first replica, and waits until it works.
func (f *fleet) elect(ctx context.Context) error {
	_, err := f.Edit(ctx, harness.Source)
	if err != nil {
		return err
	}
	var since time.Time
	if f.leader, since, err = f.start(ctx); err == nil {
		_, err = f.leader.Await(ctx, since, f.Copy, proxy.Succeeded)
	}
	return err
}

// fill starts standbys until there are n. No contender asks about the Lease before
// its caches have synced.
func (f *fleet) fill(ctx context.Context, n int) error {
	asks := proxy.Verb("watch")
	if f.contender.polls {
		asks = proxy.Verb("get")
	}
	for len(f.standbys) < n {
		r, since, err := f.start(ctx)
		if err != nil {
			return err
		}
		first, err := r.Await(ctx, since, proxy.Lease, asks, proxy.Answered)
		if err != nil {
			return err
		}
		f.standbys, f.joined = append(f.standbys, r), first.Answered
	}
	return nil
}

// succession waits for a standby's first successful mirror write.
func (f *fleet) succession(ctx context.Context, since time.Time) (*replica.Replica, proxy.Request, error) {
	write, err := f.Recorder.Wait(ctx, since, proxy.Not(f.leader.Sent), f.Copy, proxy.Succeeded)
	if err != nil {
		return nil, write, fmt.Errorf("nobody has succeeded %s: %w", f.leader.Name, err)
	}
	return f.standbys[slices.IndexFunc(f.standbys, func(r *replica.Replica) bool { return r.Sent(write) })], write, nil
}

// retire stops a fleet that has no standby, and leaves the Lease free for another.
func (f *fleet) retire(ctx context.Context) error {
	if err := f.leader.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	return collect(ctx, f.leader)
}

// collect waits for a clean exit.
func collect(ctx context.Context, r *replica.Replica) error {
	code, err := r.Wait(ctx)
	if err == nil && code != 0 {
		output := r.Output()
		err = fmt.Errorf("%s exited with code %d, and its log ends:\n%s", r.Name, code, output[max(0, len(output)-2000):])
	}
	return errors.Join(err, r.Close())
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
