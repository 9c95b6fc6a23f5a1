package library

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/test/harness"
)

const (
	optionalCRD  harness.Program = "examples/optional-crd"
	perNamespace harness.Program = "examples/per-namespace"
)

func optionalCRDScenario(t *testing.T, mayWatchDefinitions bool) *harness.Scenario {
	t.Parallel()
	s := harness.New(t, optionalCRD, lasting...)
	s.Args = append(slices.Clone(s.Args), "--api-group="+s.Widgets().Group)
	s.Must(s.Grant(s.Context(), s.Widgets().GroupResource(), "list", "watch", "patch"))
	if mayWatchDefinitions {
		s.Must(s.Grant(s.Context(), schema.GroupResource{Group: "apiextensions.k8s.io", Resource: "customresourcedefinitions"}, "watch"))
	}
	return s
}

func addWidget(s *harness.Scenario, name string) {
	s.Must(second(s.Dynamic().Resource(s.Widgets()).Namespace(s.Namespace).Create(s.Context(), s.Widget(name), create)))
}

func labelsWidget(s *harness.Scenario, r *harness.Actor, name string) {
	addWidget(s, name)
	r.Awaits(ever, proxy.Object(s.Namespace, name), proxy.Verb("patch"), proxy.Succeeded)
}

// groupIs waits until the replica's metrics show a state for the group, or no group
// of that name if state is empty.
func groupIs(s *harness.Scenario, r *harness.Actor, group, state string) {
	s.Eventually(func(ctx context.Context) error {
		_, page, err := r.Get(ctx, replica.Metrics, "/metrics")
		_, rest, _ := strings.Cut(page, `stepdown_group_state{group="`+group+`",state="`)
		if got, _, _ := strings.Cut(rest, `"`); err == nil && got != state {
			return fmt.Errorf("on %s the group is %q, want %q", r.Name, got, state)
		}
		return err
	})
}

func TestAGroupFollowsItsDefinition(t *testing.T) {
	s := optionalCRDScenario(t, true)
	crd := harness.WidgetDefinition(s.Widgets().Group, "v1")
	a := s.Start("a")
	a.Logs("Lease acquired")
	b := s.Standby("b")

	for _, name := range []string{"first", "second"} {
		s.Define(crd)
		labelsWidget(s, a, name)
		groupIs(s, b, "widgets", "standby")
		s.Undefine(crd)
		groupIs(s, a, "widgets", "waiting")
		groupIs(s, b, "widgets", "waiting")
	}

	// The definition comes and goes while the Lease is on its way from a to b.
	letIn := b.Proxy.Inject(proxy.Delay(proxy.UntilLifted), proxy.Claim)
	s.Define(crd)
	groupIs(s, b, "widgets", "standby")
	a.Send(syscall.SIGTERM)
	a.Exits(0)
	s.Undefine(crd)
	letIn()
	s.Define(crd)
	labelsWidget(s, b, "third")
	b.Send(syscall.SIGTERM)
	b.Exits(0)
}

func TestAGroupStartsWithoutTheRightToWatchDefinitions(t *testing.T) {
	s := optionalCRDScenario(t, false)
	a := s.Start("a")
	a.Says("Group state changed", "is not served")
	s.Define(harness.WidgetDefinition(s.Widgets().Group, "v1"))
	labelsWidget(s, a, "first")
}

func TestTermWhileAGroupIsStarting(t *testing.T) {
	s := optionalCRDScenario(t, true)
	s.Define(harness.WidgetDefinition(s.Widgets().Group, "v1"))
	a := s.Add("a")
	a.Proxy.Inject(proxy.Stall(), proxy.Resource("widgets"))
	a.Start().Logs("Lease acquired")
	a.Awaits(ever, proxy.Faulted)
	groupIs(s, a, "widgets", "starting")
	a.Send(syscall.SIGTERM)
	a.Exits(0)
	a.Awaits(ever, proxy.Release, proxy.Succeeded)
}

func TestTermWhileAGroupIsStopping(t *testing.T) {
	s := optionalCRDScenario(t, true)
	crd := harness.WidgetDefinition(s.Widgets().Group, "v1")
	s.Define(crd)
	a := s.Start("a")
	letThrough := a.Proxy.Inject(proxy.Delay(proxy.UntilLifted), proxy.Resource("widgets"), proxy.Write)
	addWidget(s, "held")
	a.Awaits(ever, proxy.Faulted)
	s.Undefine(crd)
	groupIs(s, a, "widgets", "stopping")
	a.Send(syscall.SIGTERM)
	a.Logs("Shutdown begins")
	a.Renews(1)
	s.Never("it released under the group's write", proxy.Release)
	letThrough()
	a.Exits(0)
	a.Awaits(ever, proxy.Release, proxy.Succeeded)
}

func TestAGroupThatHangsWhileItStopsKeepsTheLease(t *testing.T) {
	e := embed(t)
	e.opts.Lifecycle.ShutdownTimeout = time.Second
	op, running, result := e.operator(), make(chan struct{}), make(chan error, 1)
	e.Must(op.Group("stubborn", nil, func(_ context.Context, g *lifecycle.Group) error {
		g.Lead("loop", func(context.Context) error { close(running); <-t.Context().Done(); return nil })
		return nil
	}))
	e.letIn()
	go func() { result <- op.Run(context.Background()) }()
	receive(e.Scenario, running)
	go op.StopGroup(t.Context(), "stubborn") //nolint:errcheck // it cannot succeed

	err := receive(e.Scenario, result)
	if stuck, ok := errors.AsType[*lifecycle.StuckError](err); !ok || !slices.Equal(stuck.Names, []string{"stubborn/loop"}) {
		t.Errorf("got %v, want the name of the loop", err)
	}
	e.Never("it released under the loop", proxy.Release)
}

func TestStopGroupWaitsForAWriteWhoseCallerHasReturned(t *testing.T) {
	e := embed(t)
	op, returned, stopped := e.operator(), make(chan struct{}), make(chan error, 1)
	configMaps := kubernetes.NewForConfigOrDie(op.Config).CoreV1().ConfigMaps(e.Namespace)
	e.Must(op.Group("writer", nil, func(_ context.Context, g *lifecycle.Group) error {
		g.Lead("loop", func(ctx context.Context) error {
			defer close(returned)
			return second(configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "late"}}, create))
		})
		return nil
	}))
	late := []proxy.Match{proxy.From("embedded"), proxy.Resource("configmaps"), proxy.Write}
	letThrough := e.proxy.Inject(proxy.Delay(proxy.UntilLifted), late...)
	e.letIn()
	e.start(op.Run)
	e.Await(ever, late...)

	go func() { stopped <- op.StopGroup(t.Context(), "writer") }()
	receive(e.Scenario, returned)
	if e.renews(4); len(stopped) > 0 {
		t.Error("StopGroup returned before the write was answered")
	}
	letThrough()
	e.Must(receive(e.Scenario, stopped))
	e.Await(ever, append(late, proxy.Succeeded)...)
}

func TestAGroupForEachNamespace(t *testing.T) {
	t.Parallel()
	s := harness.New(t, perNamespace, lasting...)
	s.Must(s.Grant(s.Context(), schema.GroupResource{Resource: "namespaces"}, "list", "watch"))
	core := harness.ControlPlane().Client().CoreV1()
	label := func(namespace, value string) {
		patch := fmt.Appendf(nil, `{"metadata":{"labels":{"tenant-of":%q}}}`, value)
		s.Must(second(core.Namespaces().Patch(s.Context(), namespace, types.MergePatchType, patch, metav1.PatchOptions{})))
	}
	a := s.Start("a", "--selector=tenant-of="+s.Namespace)
	sweeps := func(namespace, name string) {
		expired := metav1.ObjectMeta{Name: name, Labels: map[string]string{"example.com/expired": ""}}
		s.Must(second(core.ConfigMaps(namespace).Create(s.Context(), &corev1.ConfigMap{ObjectMeta: expired}, create)))
		a.Awaits(ever, proxy.Object(namespace, name), proxy.Verb("delete"), proxy.Succeeded)
	}

	label(s.Namespace, s.Namespace)
	label(s.Target, s.Namespace)
	sweeps(s.Target, "first")
	label(s.Target, "nobody")
	groupIs(s, a, "tenant-"+s.Target, "")
	sweeps(s.Namespace, "second")
	label(s.Target, s.Namespace)
	sweeps(s.Target, "third")
	a.Send(syscall.SIGTERM)
	a.Exits(0)
}

func TestControllersFollowTheirDefinitionAndSurviveResigning(t *testing.T) {
	e := embed(t)
	e.opts.Lifecycle.Rejoin = true
	s, reconciled := e.Scenario, make(chan string, 100)
	mgr, err := ctrlruntime.NewManager(nil, manager.Options{}, e.opts)
	s.Must(err)
	s.Must(mgr.Group("widgets", informers.WhileServed(mgr.GetConfig(), s.Widgets()), func(mgr manager.Manager) error {
		if err := mgr.GetFieldIndexer().IndexField(t.Context(), s.Widget(""), "none", func(client.Object) []string { return nil }); err != nil {
			return err
		}
		return builder.ControllerManagedBy(mgr).For(s.Widget("")).Complete(reconcile.Func(func(_ context.Context, req reconcile.Request) (reconcile.Result, error) {
			reconciled <- req.Name
			return reconcile.Result{}, nil
		}))
	}))
	reconciles := func(name string) {
		addWidget(s, name)
		for got := ""; got != name; {
			got = receive(s, reconciled)
		}
	}
	e.letIn()
	e.start(mgr.Start)

	crd := harness.WidgetDefinition(s.Widgets().Group, "v1")
	s.Define(crd)
	reconciles("first")
	s.Undefine(crd)
	s.Eventually(func(context.Context) error {
		if status := mgr.Operator().Status(); status.Groups[0].State != "waiting" || len(status.CacheProblems) > 0 {
			return fmt.Errorf("the groups are %v, and the cache problems %v", status.Groups, status.CacheProblems)
		}
		return nil
	})
	s.Define(crd)
	reconciles("second")
	s.Must(mgr.Operator().Resign("the test asks"))
	s.Await(ever, proxy.Release, proxy.Succeeded)
	reconciles("third")
}
