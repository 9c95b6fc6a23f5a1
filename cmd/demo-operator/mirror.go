package main

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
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

	"github.com/stepdown/stepdown/conditions"
	"github.com/stepdown/stepdown/workers"
)

const (
	mirrorWorkers = 4
	// A permanent failure can be fixed without any event that we watch, as when
	// a missing namespace is created, so every failure is retried this often.
	longestBackoff = 10 * time.Second
	// Thousands of failing copies must leave the workers time for the healthy ones.
	retriesPerSecond = 50
)

type queue struct {
	workqueue.TypedRateLimitingInterface[types.NamespacedName]
}

// A mirrorLoop keeps each copy equal to its source.
type mirrorLoop struct {
	job             mirrorJob
	client          kubernetes.Interface
	sources, copies corev1informers.ConfigMapInformer
	tracker         *conditions.Tracker
	drainDelay      time.Duration

	// Each term has a queue of its own, and a standby has none.
	queue atomic.Pointer[queue]
}

func newMirrorLoop(client kubernetes.Interface, namespace string, tracker *conditions.Tracker, drainDelay time.Duration) (*mirrorLoop, error) {
	m := &mirrorLoop{job: mirrorJob{namespace: namespace}, client: client, tracker: tracker, drainDelay: drainDelay}
	var errs []error
	watch := func(namespace string, selector labels.Selector) corev1informers.ConfigMapInformer {
		factory := informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithNamespace(namespace),
			informers.WithTweakListOptions(func(o *metav1.ListOptions) { o.LabelSelector = selector.String() }))
		configMaps := factory.Core().V1().ConfigMaps()
		_, err := configMaps.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc:    m.enqueue,
			UpdateFunc: func(before, after any) { m.enqueue(before); m.enqueue(after) },
			DeleteFunc: m.enqueue,
		})
		errs = append(errs, err)
		return configMaps
	}
	m.sources, m.copies = watch(namespace, m.job.sources()), watch(metav1.NamespaceAll, m.job.copies())
	return m, errors.Join(errs...)
}

func (m *mirrorLoop) enqueue(object any) {
	if deleted, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = deleted.Obj
	}
	changed, ok := object.(*corev1.ConfigMap)
	if q := m.queue.Load(); q != nil && ok {
		for _, key := range m.job.affected(changed) {
			q.Add(key)
		}
	}
}

// begin is leader init. It makes the term's queue, with every copy in it.
func (m *mirrorLoop) begin(context.Context) error {
	q := &queue{workqueue.NewTypedRateLimitingQueueWithConfig(workqueue.NewTypedMaxOfRateLimiter(
		workqueue.NewTypedItemExponentialFailureRateLimiter[types.NamespacedName](100*time.Millisecond, longestBackoff),
		&workqueue.TypedBucketRateLimiter[types.NamespacedName]{Limiter: rate.NewLimiter(retriesPerSecond, 2*retriesPerSecond)},
	), workqueue.TypedRateLimitingQueueConfig[types.NamespacedName]{Name: "mirror"})}
	if last := m.queue.Swap(q); last != nil {
		last.ShutDown() // Its term may have ended before run was called.
	}

	sources, sourcesErr := m.sources.Lister().List(labels.Everything())
	copies, copiesErr := m.copies.Lister().List(labels.Everything())
	var firstPass []string
	for _, configMap := range slices.Concat(sources, copies) {
		for _, key := range m.job.affected(configMap) {
			q.Add(key)
			firstPass = append(firstPass, key.String())
		}
	}
	m.tracker.Begin(firstPass...)
	return errors.Join(sourcesErr, copiesErr)
}

func (m *mirrorLoop) run(stop context.Context) error {
	err := workers.Run(stop, m.queue.Load(), mirrorWorkers, func(_ context.Context, key types.NamespacedName) error {
		return m.tracker.Do(stop, key.String(), func(ctx context.Context) error { return m.sync(ctx, key) })
	})
	if m.drainDelay > 0 {
		return errors.Join(err, m.misbehave())
	}
	return err
}

// sync makes at most one write, to the copy key.
func (m *mirrorLoop) sync(ctx context.Context, key types.NamespacedName) error {
	// A lister fails only with NotFound, and then returns a nil object.
	source, _ := m.sources.Lister().ConfigMaps(m.job.namespace).Get(key.Name)
	existing, _ := m.copies.Lister().ConfigMaps(key.Namespace).Get(key.Name)
	configMaps := m.client.CoreV1().ConfigMaps(key.Namespace)

	switch wanted, err := m.job.wants(source, key); {
	case err != nil:
		return err
	case !wanted:
		source = nil
	case existing == nil: // The cache holds only labelled copies, so ask the server.
		if existing, err = configMaps.Get(ctx, key.Name, metav1.GetOptions{}); apierrors.IsNotFound(err) {
			existing = nil
		} else if err != nil {
			return err
		}
	}

	next, object, err := m.job.plan(key, source, existing)
	switch next {
	case doNothing:
	case doCreate:
		_, err = configMaps.Create(ctx, object, metav1.CreateOptions{})
	case doUpdate:
		_, err = configMaps.Update(ctx, object, metav1.UpdateOptions{})
	case doDelete:
		unchanged := &metav1.Preconditions{UID: &object.UID, ResourceVersion: &object.ResourceVersion}
		err = configMaps.Delete(ctx, key.Name, metav1.DeleteOptions{Preconditions: unchanged})
	}
	if next != doCreate && apierrors.IsNotFound(err) {
		return nil // The deletion event will queue the key again.
	}
	return err
}
