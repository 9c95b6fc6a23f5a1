//go:build soak

package soak

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2/textlogger"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/metricsserver"
	"github.com/stepdown/stepdown/test/harness"
)

// These operators run in the test's own process. They have no proxy, whose record of
// requests would grow the heap that is being measured.
type inProcess struct {
	*harness.Scenario
	tb      testing.TB
	watches atomic.Int64 // those that are open
}

// discard formats each line as a real log would.
var discard = textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(io.Discard)))

func newInProcess(tb testing.TB) *inProcess {
	log.SetLogger(discard)
	return &inProcess{Scenario: harness.On(tb, harness.ControlPlane(), harness.DeploymentOptions{}, ""), tb: tb}
}

func (p *inProcess) options() stepdown.Options {
	cfg := rest.CopyConfig(p.ControlPlane.Config())
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return watchCounter{next, &p.watches} })
	return stepdown.Options{
		Name: "in-process", Namespace: p.Namespace, Config: cfg,
		Lifecycle: lifecycle.Options{Rejoin: true},
		Metrics:   metricsserver.Options{MetricsAddress: "0", ProbeAddress: "0"},
	}
}

func (p *inProcess) start(run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(logr.NewContext(context.Background(), discard))
	result := make(chan error, 1)
	go func() { result <- run(ctx) }()
	stop = sync.OnceFunc(func() { cancel(); p.Must(<-result) })
	p.tb.Cleanup(stop)
	return stop
}

func (p *inProcess) await(event <-chan struct{}) {
	select {
	case <-event:
	case <-time.After(p.StepTimeout):
		p.tb.Fatal("the operator did no work")
	}
}

type watchCounter struct {
	next http.RoundTripper
	open *atomic.Int64
}

func (c watchCounter) WrappedRoundTripper() http.RoundTripper { return c.next }

func (c watchCounter) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := c.next.RoundTrip(req)
	if err == nil && req.URL.Query().Has("watch") {
		c.open.Add(1)
		resp.Body = countedBody{resp.Body, sync.OnceFunc(func() { c.open.Add(-1) })}
	}
	return resp, err
}

type countedBody struct {
	io.ReadCloser
	closed func()
}

func (b countedBody) Close() error { b.closed(); return b.ReadCloser.Close() }

type usage struct{ Goroutines, Watches, Heap int64 }

// usage returns the least of several readings, so that what is only passing through
// does not count.
func (p *inProcess) usage() usage {
	least := usage{math.MaxInt64, math.MaxInt64, math.MaxInt64}
	for range 5 {
		time.Sleep(200 * time.Millisecond)
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		least = usage{min(least.Goroutines, int64(runtime.NumGoroutine())), min(least.Watches, p.watches.Load()), min(least.Heap, int64(stats.HeapAlloc))}
	}
	return least
}

func (p *inProcess) staysFlat(cycle func()) {
	for range min(warmUpRejoins, *rejoins) {
		cycle()
	}
	before := p.usage()
	for range *rejoins {
		cycle()
	}
	after := p.usage()
	p.tb.Logf("%d cycles took the process from %+v to %+v", *rejoins, before, after)
	if after.Goroutines > before.Goroutines+goroutineSlack || after.Watches > before.Watches+1 || after.Heap > before.Heap+heapSlack {
		p.tb.Error("the process has grown")
	}
}

// manager returns a running manager, and a setup function whose controller sends on
// reconciled each time it finds the scenario's one source.
func (p *inProcess) manager(reconciled chan<- struct{}) (ctrlruntime.Manager, func(manager.Manager) error) {
	mgr, err := ctrlruntime.NewManager(nil, manager.Options{Cache: cache.Options{DefaultNamespaces: map[string]cache.Config{p.Namespace: {}}}}, p.options())
	p.Must(err)
	p.start(mgr.Start)
	return mgr, func(mgr manager.Manager) error {
		if err := mgr.GetFieldIndexer().IndexField(context.Background(), &corev1.ConfigMap{}, "none", func(client.Object) []string { return nil }); err != nil {
			return err
		}
		return builder.ControllerManagedBy(mgr).For(&corev1.ConfigMap{}).Complete(reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) {
			reconciled <- struct{}{}
			return reconcile.Result{}, nil
		}))
	}
}

func TestGroupStartsAndStops(t *testing.T) {
	p, reconciled, n := newInProcess(t), make(chan struct{}, 10), 0
	mgr, setup := p.manager(reconciled)
	p.staysFlat(func() {
		n++
		name := fmt.Sprint("group-", n)
		p.Must(mgr.Group(name, nil, setup))
		p.await(reconciled)
		p.Must(mgr.Operator().StopGroup(t.Context(), name))
	})
}

func TestGroupRejoinsUnderTheAdapter(t *testing.T) {
	p, reconciled := newInProcess(t), make(chan struct{}, 10)
	mgr, setup := p.manager(reconciled)
	p.Must(mgr.Group("controllers", nil, setup))
	p.await(reconciled)
	leases := p.ControlPlane.Client().CoordinationV1().Leases(p.Namespace)
	p.staysFlat(func() {
		_, err := forgeRelease(context.Background(), leases, "in-process")
		p.Must(err)
		p.await(reconciled)
	})
}

// A registrar is an operator or a group.
type registrar interface {
	Cache(string, lifecycle.Cache)
	Lead(string, func(context.Context) error)
}

// addParts gives op n parts, each in a group or not. A part has an informer for one
// namespace, and a write loop that calls work once.
func (p *inProcess) addParts(op *stepdown.Operator, n int, grouped bool, work func(context.Context, kubernetes.Interface)) {
	clients := kubernetes.NewForConfigOrDie(op.Config)
	for i := range n {
		name := fmt.Sprint("part-", i)
		add := func(to registrar) {
			to.Cache(name+"-cache", informers.Required(coreinformers.NewConfigMapInformer(clients, p.Namespace+"-"+name, 0, nil)))
			to.Lead(name+"-loop", func(ctx context.Context) error { work(ctx, clients); <-ctx.Done(); return nil })
		}
		if grouped {
			p.Must(op.Group(name, nil, func(_ context.Context, g *lifecycle.Group) error { add(g); return nil }))
		} else {
			add(op)
		}
	}
}

func medianMillis(samples []time.Duration) float64 {
	slices.Sort(samples)
	return samples[len(samples)/2].Seconds() * 1000
}

// BenchmarkGroupHandover runs the same parts in groups and outside them, in turns.
func BenchmarkGroupHandover(b *testing.B) {
	for _, parts := range []int{1, 10} {
		b.Run(fmt.Sprint("parts=", parts), func(b *testing.B) {
			p := newInProcess(b)
			write := func(ctx context.Context, clients kubernetes.Interface) error {
				_, err := clients.CoreV1().Secrets(p.Namespace).Create(ctx, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{GenerateName: "write-"}}, metav1.CreateOptions{})
				return err
			}
			wrote := make(chan struct{}, parts)
			awaitWrites := func() {
				for range parts {
					p.await(wrote)
				}
			}
			replica := func(grouped bool) (stop func()) {
				op, err := stepdown.New(p.options())
				p.Must(err)
				p.addParts(op, parts, grouped, func(ctx context.Context, clients kubernetes.Interface) {
					if err := write(ctx, clients); err != nil {
						b.Error(err)
					}
					wrote <- struct{}{}
				})
				stop = p.start(op.Run)
				p.Eventually(func(context.Context) error { return op.Status().Unready })
				return stop
			}

			handovers, writes := map[bool][]time.Duration{}, []time.Duration{}
			for b.Loop() {
				for _, grouped := range []bool{false, true} {
					stopLeader := replica(grouped)
					awaitWrites()
					stopStandby := replica(grouped)
					time.Sleep(300 * time.Millisecond) // for the standby to watch the Lease

					began := time.Now()
					var stopping sync.WaitGroup
					stopping.Go(stopLeader)
					awaitWrites()
					handovers[grouped] = append(handovers[grouped], time.Since(began))
					stopping.Wait()
					stopStandby()

					began = time.Now()
					p.Must(write(b.Context(), p.ControlPlane.Client()))
					writes = append(writes, time.Since(began))
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(medianMillis(handovers[false]), "ms-plain")
			b.ReportMetric(medianMillis(handovers[true]), "ms-grouped")
			b.ReportMetric(medianMillis(writes), "ms-write")
		})
	}
}

// BenchmarkGroupCount adds groups to a leader, and then shuts it down.
func BenchmarkGroupCount(b *testing.B) {
	for _, groups := range []int{100, 300, 1000} {
		b.Run(fmt.Sprint("groups=", groups), func(b *testing.B) {
			p := newInProcess(b)
			var starts, stops []time.Duration
			var heap int64
			for b.Loop() {
				op, err := stepdown.New(p.options())
				p.Must(err)
				stop := p.start(op.Run)
				before, began, leading := p.usage(), time.Now(), make(chan struct{}, groups)
				p.addParts(op, groups, true, func(context.Context, kubernetes.Interface) { leading <- struct{}{} })
				for range groups {
					p.await(leading)
				}
				starts = append(starts, time.Since(began))
				heap, began = p.usage().Heap-before.Heap, time.Now()
				stop()
				stops = append(stops, time.Since(began))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(medianMillis(starts)/float64(groups), "ms-start/group")
			b.ReportMetric(medianMillis(stops)/float64(groups), "ms-stop/group")
			b.ReportMetric(float64(heap)/1024/float64(groups), "KiB/group")
		})
	}
}

// BenchmarkGroupDefinition counts from just before a definition is created, which is a
// little before it is established.
func BenchmarkGroupDefinition(b *testing.B) {
	p := newInProcess(b)
	op, err := stepdown.New(p.options())
	p.Must(err)
	p.start(op.Run)
	var starts []time.Duration
	for b.Loop() {
		resource, leading := p.Widgets(), make(chan struct{})
		resource.Group = fmt.Sprintf("g%d.%s", len(starts), resource.Group)
		p.Must(op.Group(resource.Group, informers.WhileServed(op.Config, resource), func(_ context.Context, g *lifecycle.Group) error {
			g.Cache("cache", informers.Required(dynamicinformer.NewFilteredDynamicInformer(dynamic.NewForConfigOrDie(op.Config), resource, "", 0, nil, nil).Informer()))
			g.Lead("loop", lifecycle.Task(func(context.Context) error { close(leading); return nil }))
			return nil
		}))
		time.Sleep(300 * time.Millisecond) // for the condition to find nothing

		began := time.Now()
		p.Define(harness.WidgetDefinition(resource.Group, resource.Version))
		p.await(leading)
		starts = append(starts, time.Since(began))
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(medianMillis(starts), "ms-median")
	b.ReportMetric(slices.Max(starts).Seconds()*1000, "ms-worst")
}
