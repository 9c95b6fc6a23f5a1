package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	ctrlcontroller "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

// checkUpstream tries what the adapter assumes about controller-runtime, whose release
// the program chooses, on a cache and a controller that it then throws away. It sends no
// request.
//
// A cache that behaves otherwise could be read unproved, so that is an error. A controller
// that the adapter does not recognise is treated like any other runnable, which is safe
// but slow, so that is a warning.
func checkUpstream(logger klog.Logger) error {
	const fix = "upgrade stepdown, or use a release of controller-runtime that it supports"
	probe, err := checkCache()
	if err != nil {
		return fmt.Errorf("this release of controller-runtime could let a new leader read stale objects, because %w: %s", err, fix)
	}
	if !recognisesControllers(probe) {
		logger.Info("Warning: the controllers of this release of controller-runtime are not recognised, so handovers will be as slow as on the stock manager: " + fix)
	}
	return nil
}

// A probeInformer never runs, and notes whether it is asked if it has synced.
type probeInformer struct {
	toolscache.SharedIndexInformer
	asked *bool
}

func (probeInformer) RunWithContext(context.Context) {}
func (p probeInformer) HasSynced() bool              { *p.asked = true; return false }

func checkCache() (cache.Cache, error) {
	mapper := meta.NewDefaultRESTMapper(nil)
	for _, kind := range []string{"Secret", "ConfigMap"} {
		mapper.Add(corev1.SchemeGroupVersion.WithKind(kind), meta.RESTScopeNamespace)
	}
	var asked bool
	opts := cache.Options{HTTPClient: &http.Client{}, Mapper: mapper}
	opts.NewInformer = func(lw toolscache.ListerWatcher, example runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
		return probeInformer{toolscache.NewSharedIndexInformer(lw, example, resync, indexers), &asked}
	}
	probe, err := cache.New(&rest.Config{}, opts)
	if err != nil {
		return nil, err
	}

	// Nothing blocks on a context that has ended.
	ended, cancel := context.WithCancel(klog.NewContext(context.Background(), logr.Discard()))
	cancel()
	if err := probe.Start(ended); err != nil {
		return nil, err
	}
	if err := probe.Get(ended, client.ObjectKey{Namespace: "probe", Name: "probe"}, &corev1.Secret{}); client.IgnoreNotFound(err) == nil || !asked {
		return nil, errors.New("its reads do not wait for HasSynced")
	}

	// These options make one of each sort of composite cache. That one is only looked at,
	// because in v0.24 its Start can return before its parts have started. It has a map for
	// the namespace, one for ConfigMaps, and one for kinds that have no namespace.
	opts.DefaultNamespaces, opts.ByObject = map[string]cache.Config{"probe": {}}, map[client.Object]cache.ByObject{&corev1.ConfigMap{}: {}}
	composite, err := cache.New(&rest.Config{}, opts)
	if err != nil {
		return nil, err
	}
	parts := findInformerMaps(probe)
	if len(parts) != 1 || len(maps.Collect(parts[0].informers)) != 1 || len(findInformerMaps(composite)) != 3 || !isStock(composite) {
		return nil, errors.New("the informers of its caches cannot be found")
	}
	return probe, nil
}

func recognisesControllers(c cache.Cache) bool {
	probe, err := ctrlcontroller.NewUnmanaged("probe", ctrlcontroller.Options{SkipNameValidation: new(true), Reconciler: reconcile.Func(nil)})
	if err != nil || probe.Watch(source.Kind[client.Object](c, &corev1.Secret{}, &handler.EnqueueRequestForObject{})) != nil {
		return false
	}
	fields, ok := findController(probe)
	if !ok {
		return false
	}
	kinds, _ := fields.sources()
	return len(kinds) == 1 && fields.reconciler() != nil
}
