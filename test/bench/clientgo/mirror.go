package main

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	corev1informers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/test/bench/peer"
)

const workers = 4

// A mirrorLoop fills its queue while on standby, so a win has nothing to prepare.
type mirrorLoop struct {
	peer.Reconciler
	sources, copies corev1informers.ConfigMapInformer
	queue           workqueue.TypedRateLimitingInterface[types.NamespacedName]
}

func startMirror(ctx context.Context, client kubernetes.Interface, namespace string) (*mirrorLoop, error) {
	m := &mirrorLoop{queue: workqueue.NewTypedRateLimitingQueue(
		workqueue.NewTypedItemExponentialFailureRateLimiter[types.NamespacedName](10*time.Millisecond, 10*time.Second))}
	m.Reconciler = peer.Reconciler{Job: peer.Job{Namespace: namespace}, Client: client.CoreV1(), Cached: m.cached}
	var errs []error
	watch := func(namespace string, selector labels.Selector) corev1informers.ConfigMapInformer {
		factory := informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithNamespace(namespace),
			informers.WithTweakListOptions(func(o *metav1.ListOptions) { o.LabelSelector = selector.String() }))
		configMaps := factory.Core().V1().ConfigMaps()
		_, err := configMaps.TypedInformer().AddTypedEventHandler(corev1informers.ConfigMapHandlerFuncs{
			AddFunc:    m.enqueue,
			UpdateFunc: func(before, after *corev1.ConfigMap) { m.enqueue(before); m.enqueue(after) },
			DeleteFunc: func(deleted corev1informers.DeletedConfigMap) { m.enqueue(deleted.OptionalObj) },
		})
		errs = append(errs, err)
		factory.Start(ctx.Done())
		return configMaps
	}
	m.sources, m.copies = watch(namespace, m.Sources()), watch(metav1.NamespaceAll, m.Copies())
	return m, errors.Join(errs...)
}

func (m *mirrorLoop) awaitSync(ctx context.Context) bool {
	return cache.WaitFor(ctx, "", m.sources.Informer().HasSyncedChecker(), m.copies.Informer().HasSyncedChecker())
}

func (m *mirrorLoop) enqueue(changed *corev1.ConfigMap) {
	if changed != nil {
		for _, key := range m.Affected(changed) {
			m.queue.Add(key)
		}
	}
}

func (m *mirrorLoop) run(ctx context.Context) {
	context.AfterFunc(ctx, m.queue.ShutDown)
	var group sync.WaitGroup
	for range workers {
		group.Go(func() {
			for m.next(ctx) {
			}
		})
	}
	group.Wait()
}

func (m *mirrorLoop) next(ctx context.Context) bool {
	key, shutDown := m.queue.Get()
	if shutDown || ctx.Err() != nil {
		return false
	}
	defer m.queue.Done(key)
	if err := m.Reconcile(ctx, key); err == nil {
		m.queue.Forget(key)
	} else {
		klog.FromContext(ctx).Error(err, "Item failed and is queued again", "item", key)
		m.queue.AddRateLimited(key)
	}
	return true
}

func (m *mirrorLoop) cached(_ context.Context, key types.NamespacedName) (*corev1.ConfigMap, error) {
	informer := m.copies
	if key.Namespace == m.Namespace {
		informer = m.sources
	}
	return informer.Lister().ConfigMaps(key.Namespace).Get(key.Name)
}
