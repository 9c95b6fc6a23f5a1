package main

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	corev1ac "k8s.io/client-go/applyconfigurations/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/conditions"
)

type status struct {
	configMaps corev1client.ConfigMapInterface
}

// set returns work that writes one key of the status, and leaves the others.
func (s status) set(key, value string) func(context.Context) error {
	return func(ctx context.Context) error {
		entry := corev1ac.ConfigMap("staged-status", "").WithData(map[string]string{key: value})
		_, err := s.configMaps.Apply(ctx, entry, metav1.ApplyOptions{FieldManager: "staged-" + key, Force: true})
		return err
	}
}

// keep returns a write loop that holds key at value.
func (s status) keep(key, value string) func(context.Context) error {
	return func(ctx context.Context) error {
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			if err := conditions.Retry(ctx, s.set(key, value)); err != nil && ctx.Err() == nil {
				klog.FromContext(ctx).Error(err, "Cannot apply the payload")
			}
		}, time.Minute)
		return nil
	}
}
