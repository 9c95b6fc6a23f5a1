package library

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	corev1informers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/test/harness"
)

func (e *embedded) widgetInformer(op *stepdown.Operator) cache.SharedIndexInformer {
	return dynamicinformer.NewDynamicSharedInformerFactory(dynamic.NewForConfigOrDie(op.Config), 0).ForResource(e.Widgets()).Informer()
}

func says(err error, phrases ...string) error {
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			return fmt.Errorf("want an error with %q, got: %w", phrase, err)
		}
	}
	return nil
}

func TestMissingDefinitionIsNamedAndWaitedFor(t *testing.T) {
	e := embed(t)
	op := e.operator()
	op.Cache("widgets", informers.Required(e.widgetInformer(op)))
	e.start(op.Run)

	e.Eventually(func(context.Context) error {
		return says(op.Status().Unready, "widgets."+e.Widgets().Group, "CustomResourceDefinition")
	})
	e.Never("it campaigned with no cache", proxy.Lease)
	e.Define(harness.WidgetDefinition(e.Widgets().Group, "v1"))
	e.campaigns()
}

func TestOptionalCacheHoldsNothingUp(t *testing.T) {
	e := embed(t)
	op, leading := e.operator(), make(chan struct{})
	op.Cache("widgets", informers.Optional(e.widgetInformer(op)))
	op.Init("note", func(context.Context) error { close(leading); return nil })
	e.start(op.Run)
	e.letIn()
	receive(e.Scenario, leading)
	e.Must(op.Status().Unready)
}

func TestCatchUpThatCannotSucceedGivesUpTheLease(t *testing.T) {
	e := embed(t)
	e.opts.Lifecycle.CatchUpTimeout = 3 * time.Second
	op := e.operator()
	op.Cache("secrets", informers.Required(corev1informers.NewSecretInformer(kubernetes.NewForConfigOrDie(op.Config), e.Namespace, 0, nil)))
	op.Init("write", func(context.Context) error { t.Error("leader init ran"); return nil })
	result := make(chan error, 1)
	go func() { result <- op.Run(klog.NewContext(t.Context(), klog.Logger{})) }()

	e.campaigns()
	e.proxy.Inject(proxy.Stall(), proxy.Resource("secrets"))
	e.letIn()
	e.Must(says(receive(e.Scenario, result), "secrets in namespace"))
	e.Await(ever, proxy.Release, proxy.Succeeded)
}

func TestReplicaThatCouldNotLeadIsUnready(t *testing.T) {
	for cause, configure := range map[string]func(*embedded, *stepdown.Operator) *rest.Config{
		"informers.Tap": func(e *embedded, _ *stepdown.Operator) *rest.Config { return e.proxy.Config() },
		"cannot list": func(e *embedded, op *stepdown.Operator) *rest.Config {
			e.Must(e.Grant(e.Context(), secrets.GroupResource(), "watch"))
			cfg := rest.CopyConfig(op.Config)
			cfg.BearerToken = e.Account.BearerToken
			return cfg
		},
	} {
		t.Run(cause, func(t *testing.T) {
			e := embed(t)
			op := e.operator()
			informer := corev1informers.NewSecretInformer(kubernetes.NewForConfigOrDie(configure(e, op)), e.Namespace, 0, nil)
			op.Cache("secrets", informers.Required(informer))
			e.start(op.Run)

			receive(e.Scenario, informer.HasSyncedChecker().Done())
			e.Eventually(func(context.Context) error { return says(op.Status().Unready, cause) })
			e.Never("it campaigned", proxy.Lease)
		})
	}
}

func TestLeaderInitCanInstallTheDefinitionOfACache(t *testing.T) {
	s := ofUndefinedWidgets(embed(t))
	op, install, installed := s.operator(), make(chan struct{}), make(chan struct{})
	informer := s.dynamic(op.Config)
	widgets := informers.Optional(informer)
	op.Cache("widgets", widgets)
	op.Init("definitions", func(ctx context.Context) error {
		close(install)
		<-installed
		return informers.Await(ctx, widgets)
	})
	op.Lead("look", lifecycle.Task(s.look(informer)))
	s.start(op.Run)
	s.letIn()

	receive(s.Scenario, install)
	s.Define(harness.WidgetDefinition(s.Widgets().Group, "v1"))
	s.create("a")
	close(installed)
	s.wantCurrent()
}
