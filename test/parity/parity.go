// Package parity puts one controller-runtime program through the same faults on
// the stock manager and on stepdown's adapter.
//
// Each fault is described once. The tests of this package assert its outcome, and
// the benchmark reports how long it takes until work resumes.
package parity

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/test/harness"
)

// A Fault is one thing that goes wrong in a cluster, and what must come of it.
type Fault struct {
	Name string
	// Slow keeps the fault out of the quick runs.
	Slow bool
	// StopsStock is set if the stock manager does not resume work in any time that
	// is worth waiting for.
	StopsStock bool
	// Heavy is set if the fault starts an API server, which takes seconds of CPU time.
	Heavy bool

	// private asks for a control plane that no other test uses.
	private bool
	// run starts the replicas, brings the fault about, and returns the time until
	// work resumed.
	run func(*trial) time.Duration
}

// Faults lists every fault.
var Faults = slices.Concat(connectionFaults, cacheFaults, writeFaults, outsideFaults, processFaults, ThrottledHandovers)

// A Setup says where and on what the program runs.
type Setup struct {
	ControlPlane *controlplane.ControlPlane
	// Adapter chooses stepdown's manager instead of the stock one.
	Adapter bool
	// Timings are flags from [harness.Timings]. Nil means 15/10/2 s.
	Timings []string
	// Jitter is the longest random pause before a fault. A measurement needs it, so
	// that the fault does not always come just after a standby's poll.
	Jitter time.Duration
}

// Try runs the program through the fault, and returns the time until work resumed.
// It fails t if work does not resume, or if the adapter breaks a promise.
func (f Fault) Try(t harness.T, setup Setup) time.Duration {
	if f.private {
		setup.ControlPlane = harness.PrivateControlPlane(t, controlplane.Options{})
	}
	return f.run(newTrial(t, setup))
}

// A trial is one run of one fault.
type trial struct {
	*harness.Scenario
	t       harness.T
	adapter bool
	jitter  time.Duration
	timings []string
}

// ever is the time since which everything has happened.
var ever time.Time

func newTrial(t harness.T, setup Setup) *trial {
	args := append([]string{"--warm-up=false", fmt.Sprint("--adapter=", setup.Adapter)}, setup.Timings...)
	s := harness.On(t, setup.ControlPlane, harness.DeploymentOptions{}, harness.StockManager, args...)
	s.Unchecked = !setup.Adapter
	return &trial{s, t, setup.Adapter, setup.Jitter, setup.Timings}
}

// with adds flags for the replicas that are started from now on.
func (tr *trial) with(args ...string) { tr.Args = append(tr.Args, args...) }

// withInformers gives the program n more informers.
func (tr *trial) withInformers(n int) {
	tr.Must(tr.Grant(tr.Context(), schema.GroupResource{Resource: "secrets"}, "list", "watch"))
	tr.with(fmt.Sprint("--informers=", n))
}

// standby starts a replica, and waits until it campaigns.
func (tr *trial) standby(name string, args ...string) *harness.Actor {
	return tr.awaitCampaign(tr.Start(name, args...))
}

func (tr *trial) awaitCampaign(r *harness.Actor) *harness.Actor {
	r.Awaits(ever, proxy.Lease, proxy.Answered)
	if tr.jitter > 0 {
		tr.sleep(tr.jitter + rand.N(tr.jitter))
	}
	return r
}

// sleep is for the length of a fault. It ends the trial if the run is interrupted.
func (tr *trial) sleep(d time.Duration) {
	if ctx := tr.t.Context(); !sleep.For(ctx, d) {
		tr.Must(ctx.Err())
	}
}

// pair starts a leader and a standby.
func (tr *trial) pair() (leader, standby *harness.Actor) { return tr.Leader("a"), tr.standby("b") }

// resumes changes the source, and returns the time until any replica has copied it.
func (tr *trial) resumes() time.Duration {
	since := time.Now()
	return tr.Mirror().Answered.Sub(since)
}

// leaveWork changes the source without the leader's hearing of it, so that a
// successor has something to write at once. It returns a match for that write.
func (tr *trial) leaveWork(leader *harness.Actor) []proxy.Match {
	leader.Proxy.Inject(proxy.Lag(proxy.UntilLifted), proxy.Resource("configmaps"))
	return []proxy.Match{proxy.Not(leader.Sent), tr.Copy, proxy.Succeeded, harness.AtLeast(tr.Edit(harness.Source))}
}

// handOver sends a signal to the leader, and returns the time until another
// replica has written.
func (tr *trial) handOver(leader *harness.Actor, sig os.Signal) time.Duration {
	work := tr.leaveWork(leader)
	sent := leader.Send(sig)
	return tr.Await(ever, work...).Answered.Sub(sent)
}
