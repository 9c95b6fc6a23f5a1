package drill

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// setUp brings about the state in which every drill begins: replica a leads, and
// replica b stands by.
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
	// The churn begins only after this, because the operator may install the CRD or serve the
	// webhook that it needs, and so that the standby's start-up writes come to an end.
	r.awaitQuiet(ctx, r.standby, time.Second, 5*time.Second)
	if err := r.checkElection(); err != nil {
		return err
	}
	r.ready = time.Now()
	r.say("a leads and b stands by")
	return nil
}

// awaitCampaign waits for a replica's first request for a Lease. It goes on waiting for
// as long as the replica comes to new resources, which shows that it is still starting.
func (r *round) awaitCampaign(ctx context.Context, of *replica) error {
	asked := func() bool { return of.exited() || len(r.recorder.Requests(of.sent, proxy.Lease)) > 0 }
	if !await(ctx, patience/4, asked) && ctx.Err() == nil {
		r.say("waiting for %s to ask for a Lease: its leader election must be on", of.name)
	}
	for starting := true; starting && !asked(); {
		seen := r.countResources(of)
		starting = await(ctx, patience*3/4, func() bool { return asked() || r.countResources(of) > seen })
	}
	if asked() || ctx.Err() != nil {
		return r.checkRunning(ctx)
	}

	sent, refused := r.recorder.Requests(of.sent), r.recorder.Requests(of.sent, isRefused)
	hint := "Turn its leader election on, often with --leader-elect, and install the CRDs that it waits for with --apply."
	switch {
	case len(sent) == 0:
		hint = "It sent no request at all. If it does not read KUBECONFIG, pass it the file, as in --kubeconfig={kubeconfig}."
	case len(refused) > 0:
		hint += " " + describeRefusal(refused[len(refused)-1])
	}
	return withLog(of, "replica %s did not ask for a Lease. %s", of.name, hint)
}

// countResources returns the number of resources for which a replica has sent requests.
func (r *round) countResources(of *replica) int {
	resources := map[string]bool{}
	for _, request := range r.recorder.Requests(of.sent) {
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
		return won() || r.leader.exited() || len(r.recorder.Requests(judge.OnLease, proxy.Write, isRefused)) > 1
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

// checkElection checks that the replicas compete for a Lease.
func (r *round) checkElection() error {
	requests := r.recorder.Requests(judge.OnLease)
	for _, lease := range judge.Leases(requests) {
		if lease.Duration <= 0 {
			return fmt.Errorf("the Lease %s has no leaseDurationSeconds, so the drill cannot tell when it expires", lease.Name)
		}
	}
	claims := r.recorder.Requests(judge.Claim)
	for _, own := range r.recorder.Requests(judge.Claim, r.standby.sent) {
		if slices.ContainsFunc(claims, func(c proxy.Request) bool {
			return r.leader.sent(c) && judge.LeaseOf(c) == judge.LeaseOf(own) && c.Stored.Holder() == own.Stored.Holder()
		}) {
			return fmt.Errorf("both replicas call themselves \"%s\" in the Lease, so both lead: "+
				"have the operator use its host name or POD_NAME, or pass it {name} in a flag", plain.Line(own.Stored.Holder()))
		}
	}
	elections := judge.Elections(requests)
	if !slices.ContainsFunc(requests, func(c proxy.Request) bool {
		lease := judge.LeaseOf(c)
		return r.standby.sent(c) && (lease.Name == "" || slices.ContainsFunc(claims, func(held proxy.Request) bool {
			return r.leader.sent(held) && judge.LeaseOf(held) == lease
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
		if !replica.exited() {
			continue
		}
		how := "was ended by a signal"
		if code := replica.ExitCode(); code >= 0 {
			how = fmt.Sprint("exited with code ", code)
		}
		hint := ""
		switch output := replica.output(); {
		case strings.Contains(output, "address already in use"):
			hint = " Two replicas cannot share a port: write {port} in place of each port number, in an argument, in --env, or in a file that you name as {file:PATH}."
		case strings.Contains(output, "specify LeaderElectionNamespace"):
			hint = ` Outside a Pod, controller-runtime needs the option LeaderElectionNamespace. Set it to os.Getenv("POD_NAMESPACE"), which changes nothing in a Pod without that variable.`
		}
		return withLog(replica, "replica %s %s before the drill began.%s", replica.name, how, hint)
	}
	return nil
}
