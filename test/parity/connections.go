package parity

import (
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

var connectionFaults = []Fault{
	{Name: "the leader's API server loses etcd", Heavy: true, run: frozenServer},
	{Name: "every open connection hangs", StopsStock: true, run: hungConnections},
	{Name: "the leader's watches go silent", Slow: true, StopsStock: true, run: silentWatches},
	{Name: "an outage of 503s, 50 informers", run: shortOutage},
}

// In frozenServer the balancer notices the broken server, but it moves only new
// connections to the healthy one.
func frozenServer(tr *trial) time.Duration {
	server, balancer := tr.AddAPIServer()
	tr.Leader("a")
	balancer.Route(tr.ControlPlane.Address())
	tr.standby("b")
	server.FreezeEtcd()
	return tr.resumes()
}

// hungConnections is frozenServer when both replicas were on the broken server.
func hungConnections(tr *trial) time.Duration {
	a, b := tr.pair()
	a.Proxy.Inject(proxy.Stall(), a.Proxy.OpenConnections())
	b.Proxy.Inject(proxy.Stall(), b.Proxy.OpenConnections())
	return tr.resumes()
}

func silentWatches(tr *trial) time.Duration {
	// A watch is suspect only when it has missed the bookmark that comes every minute.
	tr.StepTimeout = 4 * time.Minute
	a := tr.Leader("a")
	a.Proxy.Inject(proxy.Lag(proxy.UntilLifted), proxy.Resource("configmaps"), proxy.Before(time.Now()))
	return tr.resumes()
}

func shortOutage(tr *trial) time.Duration {
	const informers = 50
	perSecond := tr.outage(informers, 10*time.Second)
	// The stock manager's backoff gets down to about this rate with four times the informers.
	if tr.adapter && perSecond > 8 {
		tr.t.Errorf("it sent %.1f requests a second, so its %d informers do not share a probe", perSecond, informers)
	}
	return tr.resumes()
}

// Outage makes the server answer a leader 503 for so long. It returns the requests a
// second in the last third of that time, the election's included, and the time from the
// server's return until work resumed.
func Outage(t harness.T, setup Setup, informers int, length time.Duration) (perSecond float64, resumed time.Duration) {
	tr := newTrial(t, setup)
	return tr.outage(informers, length), tr.resumes()
}

func (tr *trial) outage(informers int, length time.Duration) (perSecond float64) {
	// Both managers exit if the outage outlasts the renew deadline.
	tr.with(harness.Timings(10*time.Minute, 9*time.Minute, 2*time.Second)...)
	tr.withInformers(informers)
	a := tr.Leader("a")
	lift := a.Proxy.Inject(proxy.Fail(http.StatusServiceUnavailable, "the server is away"))
	a.Proxy.Cut()
	// Without jitter, the outage would always end at the same moment between two retries.
	tr.sleep(length*2/3 + rand.N(tr.jitter+1))
	from := time.Now()
	tr.sleep(length / 3)
	lift()
	return float64(len(tr.Recorder.Requests(proxy.Faulted, proxy.After(from)))) / time.Since(from).Seconds()
}
