package parity

import (
	"context"
	cryptorand "crypto/rand"
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

var connectionFaults = []Fault{
	{Name: "the leader's API server loses etcd", Heavy: true, run: frozenServer},
	{Name: "every open connection hangs", StopsStock: true, run: hungConnections},
	{Name: "the leader's watches go silent", Slow: true, StopsStock: true, run: silentWatches},
	{Name: "an outage of 503s, 50 informers", run: shortOutage},
	{Name: "every connection is cut", run: cutConnections},
	{Name: "a large list on a slow link", Slow: true, StopsStock: true, run: slowList},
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

// beginsList matches the first request of a plain or a streaming list, unless that asks for
// only one object.
func beginsList(r proxy.Request) bool {
	uri, err := url.ParseRequestURI(r.URI)
	if err != nil || r.Resource == "leases" {
		return false
	}
	query := uri.Query()
	return query.Get("sendInitialEvents") == "true" || r.Verb == "list" && !query.Has("continue") && query.Get("limit") != "1"
}

func cutConnections(tr *trial) time.Duration {
	if _, lists := tr.cut(2, 3*time.Second); lists > 0 {
		tr.t.Errorf("it sent %d lists, although nothing was wrong with its caches", lists)
	}
	return tr.resumes()
}

// Cuts runs a leader and a standby with so many objects, and cuts their connections n times.
// It returns the bytes that they sent and received in that time, and the lists that they began.
func Cuts(t harness.T, setup Setup, objects, n int, interval time.Duration) (bytes int64, lists int) {
	tr := newTrial(t, setup)
	tr.Must(tr.Populate(t.Context(), objects))
	return tr.cut(n, interval)
}

func (tr *trial) cut(n int, interval time.Duration) (bytes int64, lists int) {
	l := &link{}
	a := tr.startOver(l, "a")
	a.Works()
	b := tr.awaitCampaign(tr.startOver(l, "b"))
	// A reflector lists again if its watch ends within a second.
	a.Renews(3)

	began, before := time.Now(), l.carried.Load()
	for range n {
		a.Proxy.Cut()
		b.Proxy.Cut()
		tr.sleep(interval)
	}
	return l.carried.Load() - before, len(tr.Recorder.Requests(proxy.After(began), beginsList))
}

// In slowList the leader has to list again, and everything else on that connection waits for
// seconds in the link's buffers. The connection is slow and not broken, so the list must end.
// The stock manager renews over that same connection, and loses its Lease.
func slowList(tr *trial) time.Duration {
	const objects, size = 64, 150_000
	tr.Define(harness.WidgetDefinition(tr.Widgets().Group, "v1"))
	tr.Must(tr.Grant(tr.Context(), tr.Widgets().GroupResource(), "list", "watch"))
	for n := range objects {
		widget, noise := tr.Widget(fmt.Sprint("widget-", n)), make([]byte, size)
		_, _ = cryptorand.Read(noise) // it never fails, and what it gives cannot be compressed
		widget.SetAnnotations(map[string]string{"noise": base64.StdEncoding.EncodeToString(noise)})
		_, err := tr.Dynamic().Resource(tr.Widgets()).Namespace(tr.Namespace).Create(tr.Context(), widget, metav1.CreateOptions{})
		tr.Must(err)
	}
	tr.with("--widgets=" + tr.Widgets().GroupVersion().String())
	l := &link{}
	a := tr.startOver(l, "a")
	a.Works()
	a.Renews(3)

	l.bytesPerSecond.Store(400_000)
	began, before := time.Now(), l.carried.Load()
	a.Proxy.Inject(proxy.Fail(http.StatusGone, "too old").Once(), proxy.Resource("widgets"))
	a.Proxy.Cut()
	tr.Eventually(func(context.Context) error {
		if carried := l.carried.Load() - before; carried < objects*size {
			return fmt.Errorf("only %d bytes have come", carried)
		}
		return nil
	})
	took := tr.resumes()
	if lists := tr.Recorder.Requests(proxy.After(began), proxy.Resource("widgets"), beginsList); len(lists) != 1 {
		tr.t.Errorf("it began the list %d times, want once", len(lists))
	}
	return took
}
