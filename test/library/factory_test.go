package library

import (
	"context"
	"fmt"
	"strings"
	"testing"

	apiextensions "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	"k8s.io/apiextensions-apiserver/pkg/client/informers/externalversions"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	kubeinformers "k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/metadata/metadatainformer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/lifecycle"
)

// A factory is one of any kind, with the cache that is made of it.
type factory struct {
	cache    lifecycle.Cache
	informer func() cache.SharedIndexInformer
	start    func(<-chan struct{})
	shutdown func()
}

func (s *subject) typedFactory(cfg *rest.Config) factory {
	f := kubeinformers.NewSharedInformerFactoryWithOptions(kubernetes.NewForConfigOrDie(cfg), 0,
		kubeinformers.WithNamespace(s.namespace), kubeinformers.WithTweakListOptions(s.selectors))
	return factory{informers.Factory(f), f.Core().V1().Secrets().Informer, f.Start, f.Shutdown}
}

func (s *subject) generatedFactory(cfg *rest.Config) factory {
	f := externalversions.NewSharedInformerFactoryWithOptions(apiextensions.NewForConfigOrDie(cfg), 0, externalversions.WithTweakListOptions(s.selectors))
	return factory{informers.Factory(f), f.Apiextensions().V1().CustomResourceDefinitions().Informer, f.Start, f.Shutdown}
}

func (s *subject) dynamicFactory(cfg *rest.Config) factory {
	f := dynamicinformer.NewFilteredDynamicSharedInformerFactory(dynamic.NewForConfigOrDie(cfg), 0, s.namespace, s.selectors)
	return factory{informers.Factory(f), func() cache.SharedIndexInformer { return f.ForResource(s.resource).Informer() }, f.Start, f.Shutdown}
}

func (s *subject) metadataFactory(cfg *rest.Config) factory {
	f := metadatainformer.NewFilteredSharedInformerFactory(metadata.NewForConfigOrDie(cfg), 0, s.namespace, s.selectors)
	return factory{informers.Factory(f), func() cache.SharedIndexInformer { return f.ForResource(s.resource).Informer() }, f.Start, f.Shutdown}
}

// startElsewhere starts f as code that knows nothing of stepdown would.
func (s *subject) startElsewhere(f factory) {
	f.start(s.t.Context().Done())
	s.t.Cleanup(f.shutdown)
}

func TestEveryKindOfFactoryCatchesUp(t *testing.T) {
	t.Parallel()
	for kind, tc := range map[string]struct {
		of      func(*embedded) *subject
		factory func(*subject, *rest.Config) factory
	}{
		"typed":     {ofSecrets, (*subject).typedFactory},
		"generated": {ofDefinitions, (*subject).generatedFactory},
		"dynamic":   {ofWidgets, (*subject).dynamicFactory},
		"metadata":  {ofWidgets, (*subject).metadataFactory},
	} {
		for _, when := range []string{"not started", "started", "asked for later"} {
			t.Run(kind+"/"+when, func(t *testing.T) {
				s := tc.of(embed(t))
				s.create("a", "b", "ignored")
				op := s.operator()
				f := tc.factory(s, op.Config)
				if when != "asked for later" {
					f.informer()
				}
				if when == "started" {
					s.startElsewhere(f)
				}
				op.Cache("factory", f.cache)
				op.Init("look", func(ctx context.Context) error { return s.look(f.informer())(ctx) })
				s.start(op.Run)

				s.campaigns()
				receive(s.Scenario, f.informer().HasSyncedChecker().Done())
				s.lagThrough(misses["delete"])
			})
		}
	}
}

// This is how library-go operators hold their informers.
func TestStartedFactoriesOfSeveralNamespacesAreToldApart(t *testing.T) {
	s := ofSecrets(embed(t))
	other := *s
	other.namespace = s.Target
	op := s.operator()
	for n, f := range []factory{s.typedFactory(op.Config), other.typedFactory(op.Config)} {
		informer := f.informer()
		s.startElsewhere(f)
		op.Cache(fmt.Sprint("factory-", n), f.cache)
		if n == 0 {
			op.Init("look", s.look(informer))
		}
	}
	s.start(op.Run)
	s.campaigns()

	s.proxy.Inject(proxy.DropEvent("lost"), proxy.Resource("secrets"), func(r proxy.Request) bool { return !strings.Contains(r.URI, "sendInitialEvents") })
	s.create("lost")
	s.letIn()
	s.wantCurrent()
}

func TestStartedInformersThatCannotBeToldApartAreNamed(t *testing.T) {
	e := embed(t)
	op := e.operator()
	for _, colour := range []string{"red", "green"} {
		f := kubeinformers.NewSharedInformerFactoryWithOptions(kubernetes.NewForConfigOrDie(op.Config), 0, kubeinformers.WithNamespace(e.Namespace),
			kubeinformers.WithTweakListOptions(func(o *metav1.ListOptions) { o.LabelSelector = "colour=" + colour }))
		f.Core().V1().Secrets().Informer()
		f.Start(t.Context().Done())
		t.Cleanup(f.Shutdown)
		f.WaitForCacheSync(t.Context().Done())
		op.Cache(colour, informers.Factory(f))
	}
	e.start(op.Run)
	e.Eventually(func(context.Context) error {
		return says(op.Status().Unready, "Secret", "leave it to informers.Factory")
	})
}
