package drill

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
)

// setUp brings about the state in which every drill begins: replica a leads and has
// work, and replica b stands by.
func (r *round) setUp(ctx context.Context) (err error) {
	if r.leader, err = r.start("a"); err != nil {
		return err
	}
	if err := r.awaitCampaign(ctx, r.leader); err != nil {
		return err
	}
	if err := r.awaitFirstWin(ctx); err != nil {
		return err
	}
	if r.standby, err = r.start("b"); err != nil {
		return err
	}
	if err := r.awaitCampaign(ctx, r.standby); err != nil {
		return err
	}
	// The churn begins only now, because the operator may install the CRD or serve the
	// webhook that it needs, and so that the standby's start-up writes come to an end.
	r.awaitQuiet(ctx, r.standby, time.Second, 5*time.Second)
	if err := r.checkElection(); err != nil {
		return err
	}
	r.ready = time.Now()
	r.say("a leads and b stands by")
	return r.churn.begin(ctx)
}

func (r *round) start(name string) (*replica.Replica, error) {
	dir, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	pod := "drill-" + name
	started, err := replica.New(name, replica.Spec{
		Path: r.opts.Path, Args: r.opts.Args, Dir: dir, Pod: pod, Namespace: r.cluster.namespace, HideCredentials: true,
		Env: append(inheritedEnv(), "HOSTNAME="+pod, "POD_NAMESPACE="+r.cluster.namespace),
	}, r.cluster.config, &r.recorder)
	if err != nil {
		return nil, err
	}
	r.replicas, r.started = append(r.replicas, started), append(r.started, time.Now())
	if err := started.Start(); err != nil {
		return nil, fmt.Errorf("cannot start the operator: %w", err)
	}
	return started, nil
}

// inheritedEnv returns the caller's environment, without what a replica has its own
// of, and without anything that could lead it to another cluster.
func inheritedEnv() []string {
	return slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return slices.Contains([]string{"HOME", "POD_NAME", "KUBECONFIG", "KUBERNETES_MASTER", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"}, name)
	})
}

// awaitCampaign waits for a replica's first request for a Lease. It goes on waiting for
// as long as the replica comes to new resources, which shows that it is still starting.
func (r *round) awaitCampaign(ctx context.Context, of *replica.Replica) error {
	asked := func() bool { return of.Exited() || len(r.recorder.Requests(of.Sent, proxy.Lease)) > 0 }
	if !await(ctx, patience/4, asked) && ctx.Err() == nil {
		r.say("waiting for %s to ask for a Lease: its leader election must be on", of.Name)
	}
	for starting := true; starting && !asked(); {
		seen := r.countResources(of)
		starting = await(ctx, patience*3/4, func() bool { return asked() || r.countResources(of) > seen })
	}
	if asked() || ctx.Err() != nil {
		return r.checkRunning(ctx)
	}

	sent, refused := r.recorder.Requests(of.Sent), r.recorder.Requests(of.Sent, isRefused)
	hint := "Turn its leader election on, often with --leader-elect, and install the CRDs that it waits for with --apply."
	switch {
	case len(sent) == 0:
		hint = "It sent no request at all. If it does not read KUBECONFIG, pass it the file, as in --kubeconfig={kubeconfig}."
	case len(refused) > 0:
		hint += " " + describeRefusal(refused[len(refused)-1])
	}
	return withLog(of, "replica %s did not ask for a Lease. %s", of.Name, hint)
}

// countResources returns the number of resources for which a replica has sent requests.
func (r *round) countResources(of *replica.Replica) int {
	resources := map[string]bool{}
	for _, request := range r.recorder.Requests(of.Sent) {
		resources[request.Resource] = true
	}
	return len(resources)
}

func (r *round) awaitFirstWin(ctx context.Context) error {
	won := func() bool { return len(r.recorder.Requests(judge.Claim)) > 0 }
	// To read a Lease that does not exist yet is normal, and so is one failure.
	refusals := func() []proxy.Request {
		return r.recorder.Requests(judge.OnLease, isRefused, func(r proxy.Request) bool { return proxy.Write(r) || r.Status != http.StatusNotFound })
	}
	settled := func() bool {
		return won() || r.leader.Exited() || len(r.recorder.Requests(judge.OnLease, proxy.Write, isRefused)) > 1
	}
	if !await(ctx, patience/4, settled) && ctx.Err() == nil {
		r.say("waiting up to %s more for a to win the Lease: no other process may hold it", plain.Duration(patience))
		await(ctx, patience, settled)
	}
	if err := r.checkRunning(ctx); err != nil || won() {
		return err
	}
	if err := r.cluster.checkNoRival(ctx, r.recorder.Requests); err != nil {
		return err
	}
	if refused := refusals(); len(refused) > 0 {
		last := refused[len(refused)-1]
		hint := ""
		if last.Status == http.StatusNotFound {
			hint = fmt.Sprintf(" Create the namespace %s with --apply, or tell the operator to use %s.", plain.Line(last.Namespace), plain.Line(r.cluster.namespace))
		}
		return fmt.Errorf("replica a cannot take its Lease. %s%s", describeRefusal(last), hint)
	}
	return withLog(r.leader, "replica a asked for a Lease, but never took one.")
}

func isRefused(r proxy.Request) bool {
	return r.Status >= http.StatusBadRequest && r.Status != http.StatusConflict
}

func describeRefusal(r proxy.Request) string {
	path, _, _ := strings.Cut(r.URI, "?")
	return fmt.Sprintf("The server answered %d %s to: %s %s.", r.Status, http.StatusText(r.Status), plain.Line(r.Verb), plain.Line(path))
}

// checkElection checks that the replicas compete for a Lease, and learns its duration.
func (r *round) checkElection() error {
	requests := r.recorder.Requests(judge.OnLease)
	for _, lease := range judge.Leases(requests) {
		if lease.Duration <= 0 {
			return fmt.Errorf("the Lease %s has no leaseDurationSeconds, so the drill cannot tell when it expires", lease.Name)
		}
		r.leaseDuration = max(r.leaseDuration, time.Duration(lease.Duration))
	}
	claims := r.recorder.Requests(judge.Claim)
	for _, own := range r.recorder.Requests(judge.Claim, r.standby.Sent) {
		if slices.ContainsFunc(claims, func(c proxy.Request) bool {
			return r.leader.Sent(c) && judge.LeaseOf(c) == judge.LeaseOf(own) && c.Stored.Holder() == own.Stored.Holder()
		}) {
			return fmt.Errorf("both replicas call themselves \"%s\" in the Lease, so both lead. They share this machine's host name: "+
				"have the operator use POD_NAME, or pass it {name} in a flag", plain.Line(own.Stored.Holder()))
		}
	}
	elections := judge.Elections(requests)
	if !slices.ContainsFunc(requests, func(c proxy.Request) bool {
		lease := judge.LeaseOf(c)
		return r.standby.Sent(c) && (lease.Name == "" || slices.ContainsFunc(claims, func(held proxy.Request) bool {
			return r.leader.Sent(held) && judge.LeaseOf(held) == lease
		}))
	}) {
		return fmt.Errorf("the replicas do not compete: a holds the Lease %s, and b has not asked for it. Give both the same Lease", plain.Line(elections[0].String()))
	}
	return nil
}

// checkRunning fails if the drill was interrupted, or if a replica has exited before any fault.
func (r *round) checkRunning(ctx context.Context) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	for _, replica := range r.replicas {
		if !replica.Exited() {
			continue
		}
		how := "was ended by a signal"
		if _, code := replica.Exit(); code >= 0 {
			how = fmt.Sprint("exited with code ", code)
		}
		hint := ""
		switch output := replica.Output(); {
		case strings.Contains(output, "address already in use"):
			hint = " Two replicas cannot share a port: write {port} in place of each port number."
		case strings.Contains(output, "specify LeaderElectionNamespace"):
			hint = ` Outside a Pod, controller-runtime needs the option LeaderElectionNamespace. Set it to os.Getenv("POD_NAMESPACE"), which changes nothing in a Pod without that variable.`
		}
		return withLog(replica, "replica %s %s before the drill began.%s", replica.Name, how, hint)
	}
	return nil
}
