package parity

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

var cacheFaults = []Fault{
	{Name: "etcd is restored under a standby", Heavy: true, private: true, run: restoreUnderStandby},
	{Name: "etcd is restored under the leader", Heavy: true, private: true, Slow: true, StopsStock: true, run: restoreUnderLeader},
	{Name: "the standby misses an event", run: lostEvent},
	{Name: "the standby's large cache lags by 2 s", run: laggingLargeCache},
	{Name: "a kind may be listed but not watched", run: unwatchableKind},
	{Name: "another kind's CRD is deleted", run: deletedDefinition},
	{Name: "another kind's conversion webhook is dead", run: deadConversionWebhook},
	{Name: "another kind is forbidden", run: refusedKind(http.StatusForbidden, "the role was withdrawn")},
	{Name: "another kind's watch cache answers 429", run: refusedKind(http.StatusTooManyRequests, "storage is (re)initializing")},
	{Name: "the owners' version is not served for 4 s", run: unservedOwners("adapter")},
	{Name: "the owners' version is not served for 4 s, without the adapter", run: unservedOwners("client-go")},
	{Name: "consistent lists come from etcd", Heavy: true, Slow: true, run: listsFromEtcd(controlplane.ConsistentListsFromEtcd)},
	{Name: "the server has no watch cache", Heavy: true, Slow: true, run: listsFromEtcd(controlplane.NoWatchCache)},
}

// ThrottledHandovers are the faults in which a program with many informers hands
// over on a server that lets it make only a few requests at a time.
var ThrottledHandovers = []Fault{
	{Name: "a throttled handover, 200 informers", run: throttledHandover(200)},
	{Name: "a throttled handover, 1,000 informers", Slow: true, run: throttledHandover(1000)},
}

func restoreUnderStandby(tr *trial) time.Duration {
	a, _ := tr.pair()
	return tr.restoreEtcd(func() { a.Send(syscall.SIGKILL) })
}

func restoreUnderLeader(tr *trial) time.Duration {
	// The leader must outlast the restart of the control plane.
	tr.with(harness.Timings(45*time.Second, 40*time.Second, 2*time.Second)...)
	tr.pair()
	return tr.restoreEtcd(func() {})
}

// restoreEtcd undoes some hundred writes that the replicas have seen. It returns
// the time from the server's return until a new source is copied.
func (tr *trial) restoreEtcd(justBefore func()) time.Duration {
	tr.Unchecked = true
	restore, err := tr.ControlPlane.BackUp(tr.Context())
	tr.Must(err)
	tr.Must(tr.Populate(tr.Context(), 300))
	tr.Edit("undone")
	tr.Await(ever, tr.Copy, proxy.Object(tr.Target, "undone"), proxy.Succeeded)
	undoneVersion := harness.Version(tr.Mirror().Sent)

	justBefore()
	// Refused connections make informers resume their watches, as they do when
	// a real server restarts. After any other error they would list again.
	for _, r := range tr.Replicas() {
		r.Proxy.Refuse()
	}
	tr.Must(restore(tr.Context()))
	restored := time.Now()
	tr.Edit("new")
	for _, r := range tr.Replicas() {
		tr.Must(r.Proxy.Heal())
	}
	took := tr.Await(restored, tr.Copy, proxy.Object(tr.Target, "new"), proxy.Succeeded).Answered.Sub(restored)

	// One more change gives a wrong write the time to come out of the queue.
	tr.Mirror()
	tr.Never("it wrote back what the restore had undone", tr.Copy, proxy.After(restored), func(r proxy.Request) bool {
		return r.Name == "undone" && r.Verb != "delete" || harness.Version(r.Sent) == undoneVersion
	})
	return took
}

func lostEvent(tr *trial) time.Duration {
	a, b := tr.pair()
	tr.leaveWork(a)
	b.Proxy.Inject(proxy.DropEvent("missed"), proxy.Before(time.Now()))
	tr.Edit("missed")
	tr.Edit(harness.Source) // This takes the standby's version past the lost event.
	sent := a.Send(syscall.SIGTERM)
	return b.Awaits(ever, tr.Copy, proxy.Object(tr.Target, "missed"), proxy.Succeeded).Answered.Sub(sent)
}

// In laggingLargeCache the catch-up takes its list from the watch cache. If that list were
// too old, the successor would copy an old source, and the checker would report the write.
func laggingLargeCache(tr *trial) time.Duration {
	tr.Must(tr.Populate(tr.Context(), 600))
	a, b := tr.pair()
	sources := func(r proxy.Request) bool { return r.Resource == "configmaps" && r.Namespace == tr.Namespace }
	b.Proxy.Inject(proxy.Lag(2*time.Second), sources, proxy.Before(time.Now()))
	a.Works()
	return tr.handOver(a, syscall.SIGTERM)
}

// In unwatchableKind the standby's reflector has had time to begin its long pauses.
func unwatchableKind(tr *trial) time.Duration {
	a, b := tr.Leader("a"), tr.Add("b")
	b.Proxy.Inject(proxy.Fail(http.StatusForbidden, "cannot watch"), proxy.Resource("configmaps"), proxy.Verb("watch"))
	tr.awaitCampaign(b.Start())
	tr.sleep(8 * time.Second)
	return tr.handOver(a, syscall.SIGTERM)
}

// pairWithWidgets starts a leader and a standby that have a second controller, for
// the definition's last version.
func (tr *trial) pairWithWidgets(crd *apiextensionsv1.CustomResourceDefinition) (leader, standby *harness.Actor) {
	tr.Define(crd)
	tr.Must(tr.Grant(tr.Context(), tr.Widgets().GroupResource(), "list", "watch"))
	if !tr.adapter {
		// A cold controller waits for every informer of the cache, a broken one
		// included. Only with warm controllers does the stock manager go on.
		tr.with("--warm-up=true")
	}
	tr.with("--widgets=" + crd.Spec.Group + "/" + crd.Spec.Versions[len(crd.Spec.Versions)-1].Name)
	leader, standby = tr.pair()
	// The stock manager campaigns while it is still warming its controllers.
	standby.Awaits(ever, proxy.Resource("widgets"), proxy.Verb("watch"), proxy.Succeeded)
	leader.Renews(2)
	return leader, standby
}

// mirrorGoesOn hands over while Widgets cannot be read. The mirror controller must
// keep working, and the adapter must log the server's own reason.
func (tr *trial) mirrorGoesOn(leader, standby *harness.Actor, reason string) time.Duration {
	took := tr.handOver(leader, syscall.SIGTERM)
	if tr.adapter {
		standby.Says(tr.Widgets().Group, reason)
	}
	standby.Works()
	return took
}

func deletedDefinition(tr *trial) time.Duration {
	crd := harness.WidgetDefinition(tr.Widgets().Group, "v1")
	a, b := tr.pairWithWidgets(crd)
	tr.Undefine(crd)
	return tr.mirrorGoesOn(a, b, "404 Not Found")
}

func deadConversionWebhook(tr *trial) time.Duration {
	crd := harness.WidgetDefinition(tr.Widgets().Group, "v1", "v2")
	stop := tr.ConvertWidgets(crd)
	a, b := tr.pairWithWidgets(crd)
	stop()
	// This is stored without conversion, and cannot be served as v2.
	_, err := tr.Dynamic().Resource(tr.Widgets()).Namespace(tr.Namespace).Create(tr.Context(), tr.Widget("old"), metav1.CreateOptions{})
	tr.Must(err)
	return tr.mirrorGoesOn(a, b, "conversion webhook")
}

func refusedKind(code int, reason string) func(*trial) time.Duration {
	return func(tr *trial) time.Duration {
		a, b := tr.pairWithWidgets(harness.WidgetDefinition(tr.Widgets().Group, "v1"))
		b.Proxy.Inject(proxy.Fail(code, reason), proxy.Resource("widgets"))
		return tr.mirrorGoesOn(a, b, reason)
	}
}

// In unservedOwners the program deletes children whose owner is missing. It returns the
// time from the owners' return until it has deleted an orphan. form is how the program uses
// stepdown, if it does.
func unservedOwners(form string) func(*trial) time.Duration {
	return func(tr *trial) time.Duration {
		tr.Program = harness.Reaper
		tr.Args = append(slices.Clone(tr.timings), "--form="+map[bool]string{true: form, false: "stock"}[tr.adapter])
		owners := tr.Owners()
		a := tr.Start("a")
		a.Awaits(ever, owners.Child("first-zombie"))
		b := tr.standby("b")
		letIn := b.Proxy.Inject(proxy.Stall(), proxy.Claim)
		a.Send(syscall.SIGTERM)
		a.Exits(0)

		owners.Serve(false)
		owners.Create("late")
		owners.Child("late")
		reaped := owners.Child("zombie")
		letIn()
		b.Awaits(ever, proxy.Claim, proxy.Succeeded)
		tr.sleep(4 * time.Second)
		owners.Serve(true)
		served := time.Now()
		return b.Awaits(ever, reaped).Answered.Sub(served)
	}
}

// listsFromEtcd hands over a large, quiet cache on a server that cannot answer a
// consistent list from its watch cache.
func listsFromEtcd(serverArgs []string) func(*trial) time.Duration {
	return func(tr *trial) time.Duration {
		tr.Must(tr.Populate(tr.Context(), 2100))
		tr.AddAPIServer(serverArgs...)
		a, b := tr.pair()
		sent := time.Now()
		took := tr.handOver(a, syscall.SIGTERM)
		if tr.adapter {
			tr.Never("it waited for a watch cache that was not moving", b.Sent, func(r proxy.Request) bool { return r.Status == http.StatusGatewayTimeout })
			tr.Never("it read a whole collection from etcd at once", b.Sent, proxy.Verb("list"), proxy.After(sent), func(r proxy.Request) bool {
				return r.Namespace == tr.Namespace && r.Resource == "configmaps" && !strings.Contains(r.URI, "limit=")
			})
		}
		return took
	}
}

func throttledHandover(informers int) func(*trial) time.Duration {
	return func(tr *trial) time.Duration {
		tr.withInformers(informers)
		a, b := tr.pair()
		// Any request can be rejected from here on, so let the standby finish its start.
		a.Renews(2)
		tr.LimitConcurrency()
		sent := time.Now()
		took := tr.handOver(a, syscall.SIGTERM)
		if tr.adapter {
			// The mirror controller may have started before these informers had caught up.
			for n := range informers {
				b.Awaits(sent, proxy.Verb("list"), proxy.Object(fmt.Sprint("tenant-", n), ""), proxy.Succeeded)
			}
		}
		b.Renews(1) // It has kept the Lease.
		rejected := tr.Recorder.Requests(b.Sent, proxy.After(sent), func(r proxy.Request) bool { return r.Status == http.StatusTooManyRequests })
		if tr.adapter && len(rejected) > informers/2 {
			tr.t.Errorf("%d of its requests were rejected, so it did not slow down", len(rejected))
		}
		return took
	}
}
