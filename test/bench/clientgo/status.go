package main

import (
	"context"
	"encoding/json"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/retry"
	"k8s.io/klog/v2"
)

// A statusLoop makes the status writes that the demo operator makes in a healthy
// term: one that names the leader, and a final one that names nobody.
type statusLoop struct {
	configMaps corev1client.ConfigMapInterface
	name       string

	// stored is as last written, which saves the final write a read.
	stored *corev1.ConfigMap
}

func (s *statusLoop) run(stop, finishing context.Context, leader string) error {
	write := func(leader string) error {
		return retry.RetryOnConflict(retry.DefaultRetry, func() error { return s.write(finishing, leader) })
	}
	if err := write(leader); err != nil {
		klog.FromContext(stop).Error(err, "Cannot write the status", "configMap", s.name)
	}
	<-stop.Done()
	if err := write(""); err != nil {
		return fmt.Errorf("writing the final status: %w", err)
	}
	return nil
}

func (s *statusLoop) write(ctx context.Context, leader string) (err error) {
	status := s.stored
	s.stored = nil
	if status == nil {
		if status, err = s.configMaps.Get(ctx, s.name, metav1.GetOptions{}); apierrors.IsNotFound(err) {
			status, err = s.fresh()
		}
		if err != nil {
			return err
		}
	}

	status.Data = map[string]string{"conditions": status.Data["conditions"], "leader": leader}
	if status.UID == "" {
		status, err = s.configMaps.Create(ctx, status, metav1.CreateOptions{})
	} else {
		status, err = s.configMaps.Update(ctx, status, metav1.UpdateOptions{})
	}
	if err == nil {
		s.stored = status
	}
	return err
}

func (s *statusLoop) fresh() (*corev1.ConfigMap, error) {
	now := metav1.Now()
	conditions, err := json.Marshal([]metav1.Condition{
		{Type: "Available", Status: metav1.ConditionTrue, Reason: "Running", LastTransitionTime: now},
		{Type: "Progressing", Status: metav1.ConditionFalse, Reason: "AsExpected", LastTransitionTime: now},
		{Type: "Degraded", Status: metav1.ConditionFalse, Reason: "AsExpected", LastTransitionTime: now},
	})
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: s.name}, Data: map[string]string{"conditions": string(conditions)}}, err
}
