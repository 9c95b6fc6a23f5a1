package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	corev1informers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/conditions"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	conditionsKey = "conditions"
	leaderKey     = "leader"
)

// A statusLoop writes the leader and the conditions to the status ConfigMap.
type statusLoop struct {
	configMaps corev1client.ConfigMapInterface
	name       string
	tracker    *conditions.Tracker

	// The informer is only a trigger: it lets the loop undo other people's edits.
	informer cache.SharedIndexInformer
	edited   chan struct{}

	// stored is the object as last read or written, or nil if that is unknown. It
	// lets the final write go out without a read.
	stored *corev1.ConfigMap
}

func newStatusLoop(client kubernetes.Interface, namespace, name string, tracker *conditions.Tracker) (*statusLoop, error) {
	s := &statusLoop{configMaps: client.CoreV1().ConfigMaps(namespace), name: name, tracker: tracker, edited: make(chan struct{}, 1)}
	s.informer = corev1informers.NewFilteredConfigMapInformer(client, namespace, 0, nil, func(o *metav1.ListOptions) {
		o.FieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, name).String()
	})
	_, err := s.informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(any) { s.noteEdit() },
		UpdateFunc: func(_, _ any) { s.noteEdit() },
		DeleteFunc: func(any) { s.noteEdit() },
	})
	return s, err
}

func (s *statusLoop) noteEdit() {
	select {
	case s.edited <- struct{}{}:
	default:
	}
}

func (s *statusLoop) run(stop context.Context) error {
	leader, _ := lifecycle.Leading(stop)
	if leader == "" { // Leader election is turned off.
		leader, _ = os.Hostname()
	}
	write := func(stop context.Context, leader string) error {
		return conditions.Retry(stop, func(ctx context.Context) error { return s.write(ctx, leader) })
	}

	// Limit the rate, since each of thousands of failing copies changes the conditions.
	pace := rate.NewLimiter(rate.Every(time.Second), 10)
	for s.stored = nil; stop.Err() == nil; {
		var retry <-chan time.Time
		if err := write(stop, leader); err != nil && stop.Err() == nil {
			klog.FromContext(stop).Error(err, "Cannot write the status", "configMap", s.name)
			retry = time.After(longestBackoff)
		}
		select {
		case <-s.edited:
			s.stored = nil
		case <-s.tracker.Changed():
		case <-retry:
		case <-stop.Done():
		}
		_ = pace.Wait(stop) // It fails only once stop has ended.
	}

	finishing := lifecycle.Finishing(stop)
	if _, lost := lifecycle.Leading(stop); lost != nil {
		return nil // The next leader owns the status now, and the runner reports the loss.
	}
	if err := write(finishing, ""); err != nil {
		return fmt.Errorf("writing the final status: %w", err)
	}
	return nil
}

// write stores the leader and the conditions, unless they are there already.
func (s *statusLoop) write(ctx context.Context, leader string) (err error) {
	status := s.stored
	s.stored = nil
	if status == nil {
		if status, err = s.configMaps.Get(ctx, s.name, metav1.GetOptions{}); apierrors.IsNotFound(err) {
			status = &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: s.name}}
		} else if err != nil {
			return err
		}
	}

	var list []metav1.Condition
	if json.Unmarshal([]byte(status.Data[conditionsKey]), &list) != nil {
		list = nil // The list is missing or malformed, so start a new one.
	}
	if stored, ok := status.Data[leaderKey]; !s.tracker.Apply(&list, 0) && ok && stored == leader {
		s.stored = status
		return nil
	}
	encoded, err := json.Marshal(list)
	if err != nil {
		return err
	}
	if status.Data == nil {
		status.Data = map[string]string{}
	}
	status.Data[conditionsKey], status.Data[leaderKey] = string(encoded), leader

	if status.UID == "" {
		status, err = s.configMaps.Create(ctx, status, metav1.CreateOptions{})
	} else if status, err = s.configMaps.Update(ctx, status, metav1.UpdateOptions{}); apierrors.IsNotFound(err) {
		return s.write(ctx, leader)
	}
	if err == nil {
		s.stored = status
	}
	return err
}
