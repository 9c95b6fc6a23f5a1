package main

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
)

// A writer times updates of a ConfigMap of its own, on a connection that is open.
type writer struct {
	configMaps corev1client.ConfigMapInterface
	object     *corev1.ConfigMap
}

func newWriter(ctx context.Context, cfg *rest.Config, namespace string) (*writer, error) {
	cfg = rest.CopyConfig(cfg)
	cfg.QPS = -1
	client, err := corev1client.NewForConfig(cfg)
	if err != nil {
		return nil, err
	}
	w := &writer{configMaps: client.ConfigMaps(namespace)}
	w.object, err = w.configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "written-"}}, metav1.CreateOptions{})
	return w, err
}

func (w *writer) write(ctx context.Context) (took time.Duration, err error) {
	// The server would not store an update that changed nothing.
	w.object.Data = map[string]string{"after": w.object.ResourceVersion}
	began := time.Now()
	w.object, err = w.configMaps.Update(ctx, w.object, metav1.UpdateOptions{})
	return time.Since(began), err
}
