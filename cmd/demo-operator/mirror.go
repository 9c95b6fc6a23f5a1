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
	"k8s.io/client-go/util/workqueue"

	"github.com/stepdown/stepdown/conditions"
	"github.com/stepdown/stepdown/internal/mirror"
	"github.com/stepdown/stepdown/workers"
)

const (
	mirrorWorkers = 4
	// What fails for good may still be mended unseen, as when a namespace appears.
	longestBackoff = 10 * time.Second
	// Thousands of failing copies must leave the workers time for the healthy ones.
	retriesPerSecond = 50
)

type queue struct {
	workqueue.TypedRateLimitingInterface[types.NamespacedName]
}

// A mirrorLoop keeps the copies as their sources are.
type mirrorLoop struct {
	job             mirror.Job
	client          kubernetes.Interface
	sources, copies corev1informers.ConfigMapInformer
	tracker         *conditions.Tracker
	drainDelay      time.Duration

	// Each term has a queue of its own, and a standby has none.
	queue atomic.Pointer[queue]
}

func newMirrorLoop(client kubernetes.Interface, namespace string, tracker *conditions.Tracker, drainDelay time.Duration) (*mirrorLoop, error) {
	m := &mirrorLoop{job: mirror.Job{Namespace: namespace}, client: client, tracker: tracker, drainDelay: drainDelay}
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
		return configMaps
	}
	m.sources, m.copies = watch(namespace, m.job.Sources()), watch(metav1.NamespaceAll, m.job.Copies())
	return m, errors.Join(errs...)
}

func (m *mirrorLoop) enqueue(changed *corev1.ConfigMap) {
	if q := m.queue.Load(); q != nil && changed != nil {
		for _, key := range m.job.Affected(changed) {
			q.Add(key)
		}
	}
}

// begin is leader init. It makes the term's queue, with every copy in it.
func (m *mirrorLoop) begin(context.Context) error {
	q := &queue{workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedMaxOfRateLimiter(
		workqueue.NewTypedItemExponentialFailureRateLimiter[types.NamespacedName](100*time.Millisecond, longestBackoff),
		&workqueue.TypedBucketRateLimiter[types.NamespacedName]{Limiter: rate.NewLimiter(retriesPerSecond, 2*retriesPerSecond)},
	))}
	if last := m.queue.Swap(q); last != nil {
		last.ShutDown() // in case its term ended before run was called
	}

	sources, sourcesErr := m.sources.Lister().List(labels.Everything())
	copies, copiesErr := m.copies.Lister().List(labels.Everything())
	var firstPass []string
	for _, configMap := range slices.Concat(sources, copies) {
		for _, key := range m.job.Affected(configMap) {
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
