package main

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	goruntime "runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apiextensions "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	library "github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/test/harness"
)

// startMeasures are the time, the requests, the log lines and the goroutines of one start.
func startMeasures(kinds int) [4]measure {
	row := number(float64(kinds)) + " kinds"
	return [4]measure{{"Start", row, seconds}, {"Requests", row, count}, {"Log lines", row, count}, {"Goroutines", row, count}}
}

var moreGroups = flag.Bool("more-groups", false, "In the section groups, also start 1,000 groups. That takes several minutes more.")

func (p plan) groupCounts() []int {
	if *moreGroups {
		return append(slices.Clone(p.kinds), 1_000)
	}
	return p.kinds
}

var groupSection = section{
	name:      "groups",
	timed:     (*bench).groups,
	ownServer: true,
	tables: func(p plan) []table {
		tables := []table{
			{title: "Starting a controller for each of many CRDs", note: "Until every controller has reconciled its one object, with an election, in the benchmark's own process. " +
				"Under the adapter each is in a group with the condition WhileServed."},
			{title: "Requests in that time"}, {title: "Log lines in that time"}, {title: "Goroutines added"},
		}
		for _, kinds := range p.groupCounts() {
			for n, m := range startMeasures(kinds) {
				tables[n].rows = append(tables[n].rows, m)
			}
		}
		return tables
	},
}

func (b *bench) groups(ctx context.Context) error {
	ctrllog.SetLogger(logr.Discard())
	var kinds []*apiextensionsv1.CustomResourceDefinition
	for _, n := range b.groupCounts() {
		for len(kinds) < n {
			crd, err := b.defineKind(ctx, len(kinds))
			if err != nil {
				return err
			}
			kinds = append(kinds, crd)
		}
		for _, crd := range kinds {
			if err := b.ensureObject(ctx, crd); err != nil {
				return err
			}
		}
		for round := range b.groupRounds {
			for _, c := range []contender{adapter, stockManager} {
				if err := b.startKinds(ctx, c, kinds, fmt.Sprintf("groups-%d-%d-%t", n, round, c.polls)); err != nil {
					return fmt.Errorf("%s with %d kinds: %w", c.name, n, err)
				}
			}
		}
	}
	return nil
}

// defineKind puts ten kinds into each API group.
func (b *bench) defineKind(ctx context.Context, n int) (*apiextensionsv1.CustomResourceDefinition, error) {
	crd := harness.WidgetDefinition(fmt.Sprintf("group%d.example.com", n/10), "v1")
	crd.Spec.Names = apiextensionsv1.CustomResourceDefinitionNames{Plural: fmt.Sprintf("kind%ds", n), Kind: fmt.Sprint("Kind", n)}
	crd.Name = crd.Spec.Names.Plural + "." + crd.Spec.Group
	return apiextensions.NewForConfigOrDie(b.cp.Config()).ApiextensionsV1().CustomResourceDefinitions().Create(ctx, crd, metav1.CreateOptions{})
}

func resourceOf(crd *apiextensionsv1.CustomResourceDefinition) schema.GroupVersionResource {
	return schema.GroupVersionResource{Group: crd.Spec.Group, Version: "v1", Resource: crd.Spec.Names.Plural}
}

func objectOf(crd *apiextensionsv1.CustomResourceDefinition) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(resourceOf(crd).GroupVersion().WithKind(crd.Spec.Names.Kind))
	object.SetName("only")
	return object
}

// ensureObject also waits until the kind is served.
func (b *bench) ensureObject(ctx context.Context, crd *apiextensionsv1.CustomResourceDefinition) error {
	ctx, cancel := context.WithTimeout(ctx, fleetTimeout)
	defer cancel()
	objects := dynamic.NewForConfigOrDie(b.cp.Config()).Resource(resourceOf(crd)).Namespace(metav1.NamespaceDefault)
	return retry.Until(ctx, func() error {
		_, err := objects.Create(ctx, objectOf(crd), metav1.CreateOptions{})
		return client.IgnoreAlreadyExists(err)
	})
}

type countingTransport struct {
	next     http.RoundTripper
	requests *atomic.Int64
}

func (t countingTransport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t countingTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	t.requests.Add(1)
	return t.next.RoundTrip(req)
}

// startKinds takes one sample. leaseName must be new, so that nobody holds it.
func (b *bench) startKinds(ctx context.Context, c contender, kinds []*apiextensionsv1.CustomResourceDefinition, leaseName string) error {
	var requests, lines, left atomic.Int64
	cfg := rest.CopyConfig(b.cp.Config())
	cfg.QPS = -1
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return countingTransport{next, &requests} })
	opts := manager.Options{
		LeaderElection: true, LeaderElectionID: leaseName, LeaderElectionNamespace: metav1.NamespaceDefault,
		Logger: funcr.New(func(_, _ string) { lines.Add(1) }, funcr.Options{}),
	}
	opts.Metrics.BindAddress, opts.Controller.SkipNameValidation = "0", new(true)

	ctx, stop := context.WithTimeout(ctx, fleetTimeout)
	defer stop()
	left.Store(int64(len(kinds)))
	began, goroutines := time.Now(), goruntime.NumGoroutine()
	setUp := func(mgr manager.Manager, crd *apiextensionsv1.CustomResourceDefinition) error {
		reconciled := sync.OnceFunc(func() {
			if left.Add(-1) > 0 {
				return
			}
			values := [4]float64{time.Since(began).Seconds(), float64(requests.Load()), float64(lines.Load()), float64(goruntime.NumGoroutine() - goroutines)}
			for n, m := range startMeasures(len(kinds)) {
				b.record(m, c, values[n])
			}
			stop()
		})
		return builder.ControllerManagedBy(mgr).For(objectOf(crd)).Complete(reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) {
			reconciled()
			return reconcile.Result{}, nil
		}))
	}

	mgr, err := newManagerOfKinds(c, cfg, opts, kinds, setUp)
	if err == nil {
		err = mgr.Start(ctx)
	}
	if err == nil && left.Load() > 0 {
		return fmt.Errorf("%d controllers have not started: %w", left.Load(), ctx.Err())
	}
	return err
}

func newManagerOfKinds(c contender, cfg *rest.Config, opts manager.Options, kinds []*apiextensionsv1.CustomResourceDefinition,
	setUp func(manager.Manager, *apiextensionsv1.CustomResourceDefinition) error,
) (manager.Manager, error) {
	if c == stockManager {
		mgr, err := manager.New(cfg, opts)
		for n := 0; err == nil && n < len(kinds); n++ {
			err = setUp(mgr, kinds[n])
		}
		return mgr, err
	}
	mgr, err := ctrlruntime.NewManager(cfg, opts, library.Options{})
	for n := 0; err == nil && n < len(kinds); n++ {
		crd := kinds[n]
		err = mgr.Group(crd.Name, informers.WhileServed(mgr.GetConfig(), resourceOf(crd)), func(mgr manager.Manager) error { return setUp(mgr, crd) })
	}
	return mgr, err
}
