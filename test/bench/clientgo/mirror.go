package main

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	corev1informers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/mirror"
)

const workers = 4

// A mirrorLoop fills its queue while on standby, so a win has nothing to prepare.
type mirrorLoop struct {
	job             mirror.Job
	client          kubernetes.Interface
	sources, copies corev1informers.ConfigMapInformer
	queue           workqueue.TypedRateLimitingInterface[types.NamespacedName]
}

func startMirror(ctx context.Context, client kubernetes.Interface, namespace string) (*mirrorLoop, error) {
	m := &mirrorLoop{job: mirror.Job{Namespace: namespace}, client: client, queue: workqueue.NewTypedRateLimitingQueue(
		workqueue.NewTypedItemExponentialFailureRateLimiter[types.NamespacedName](10*time.Millisecond, 10*time.Second))}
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
	m.sources, m.copies = watch(namespace, m.job.Sources()), watch(metav1.NamespaceAll, m.job.Copies())
	return m, errors.Join(errs...)
}

func (m *mirrorLoop) awaitSync(ctx context.Context) bool {
	return cache.WaitFor(ctx, "", m.sources.Informer().HasSyncedChecker(), m.copies.Informer().HasSyncedChecker())
}

func (m *mirrorLoop) enqueue(changed *corev1.ConfigMap) {
	if changed != nil {
		for _, key := range m.job.Affected(changed) {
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
	// After a conflict the cache will tell of the change.
	if err := m.sync(ctx, key); err == nil || apierrors.IsConflict(err) {
		m.queue.Forget(key)
	} else if ctx.Err() == nil {
		klog.FromContext(ctx).Error(err, "Item failed and is queued again", "item", key)
		m.queue.AddRateLimited(key)
	}
	return true
}

// sync makes at most one write, to the copy key.
func (m *mirrorLoop) sync(ctx context.Context, key types.NamespacedName) error {
	// A lister's only error is NotFound, which comes with nil.
	source, _ := m.sources.Lister().ConfigMaps(m.job.Namespace).Get(key.Name)
	existing, _ := m.copies.Lister().ConfigMaps(key.Namespace).Get(key.Name)
	configMaps := m.client.CoreV1().ConfigMaps(key.Namespace)

	switch wanted, err := m.job.Wants(source, key); {
	case err != nil:
		return err
	case !wanted:
		source = nil
	case existing == nil: // but the cache holds only what is labelled as a copy
		if existing, err = configMaps.Get(ctx, key.Name, metav1.GetOptions{}); apierrors.IsNotFound(err) {
			existing = nil
		} else if err != nil {
			return err
		}
	}

	action, object, err := m.job.Plan(key, source, existing)
	switch action {
	case mirror.Nothing:
	case mirror.Create:
		_, err = configMaps.Create(ctx, object, metav1.CreateOptions{})
	case mirror.Update:
		_, err = configMaps.Update(ctx, object, metav1.UpdateOptions{})
	case mirror.Delete:
		unchanged := &metav1.Preconditions{UID: &object.UID, ResourceVersion: &object.ResourceVersion}
		err = configMaps.Delete(ctx, key.Name, metav1.DeleteOptions{Preconditions: unchanged})
	}
	if action != mirror.Create && apierrors.IsNotFound(err) {
		return nil // the cache will tell of the deletion, and the key come round again
	}
	return err
}
