package main

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// leadByAnnotation runs client-go's own elector, and releases once work returns.
func leadByAnnotation(configMaps corev1client.ConfigMapInterface, work func()) error {
	election, release := context.WithCancel(context.Background())
	defer release()
	leaderelection.RunOrDie(election, leaderelection.LeaderElectionConfig{
		Lock:          &annotationLock{configMaps: configMaps},
		LeaseDuration: *duration, RenewDeadline: *duration - 2*time.Second, RetryPeriod: 500 * time.Millisecond,
		ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(context.Context) { work(); release() },
			OnStoppedLeading: func() {},
		},
	})
	if election.Err() == nil {
		return errors.New("the lock was lost")
	}
	return nil
}

// annotationLock stores the record as client-go did up to v0.27.
type annotationLock struct {
	configMaps corev1client.ConfigMapInterface
	last       *corev1.ConfigMap
}

func (*annotationLock) Identity() string   { return os.Getenv("POD_NAME") }
func (*annotationLock) Describe() string   { return *lockName }
func (*annotationLock) RecordEvent(string) {}

func (l *annotationLock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	if err := l.keep(l.configMaps.Get(ctx, *lockName, metav1.GetOptions{})); err != nil {
		return nil, nil, err
	}
	record, raw := &resourcelock.LeaderElectionRecord{}, []byte(l.last.Annotations[resourcelock.LeaderElectionRecordAnnotationKey])
	if len(raw) == 0 {
		return record, raw, nil
	}
	return record, raw, json.Unmarshal(raw, record)
}

func (l *annotationLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	empty := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: *lockName}}
	return l.keep(l.configMaps.Create(ctx, annotate(empty, record), metav1.CreateOptions{}))
}

func (l *annotationLock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.keep(l.configMaps.Update(ctx, annotate(l.last, record), metav1.UpdateOptions{}))
}

func (l *annotationLock) keep(configMap *corev1.ConfigMap, err error) error {
	if err == nil {
		l.last = configMap
	}
	return err
}

func annotate(configMap *corev1.ConfigMap, record resourcelock.LeaderElectionRecord) *corev1.ConfigMap {
	raw, _ := json.Marshal(record) // it holds nothing that can fail
	metav1.SetMetaDataAnnotation(&configMap.ObjectMeta, resourcelock.LeaderElectionRecordAnnotationKey, string(raw))
	return configMap
}
