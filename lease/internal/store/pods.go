package store

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"
)

// Pods gives access to single Pods. A nil Pod means that there is none of that name.
type Pods interface {
	Get(ctx context.Context, namespace, name string) (*corev1.Pod, error)
	// Watch delivers the Pod, if it exists, and then each change until the stream ends.
	Watch(ctx context.Context, namespace, name string, deliver func(*corev1.Pod)) error
}

type podStore struct{ client rest.Interface }

func (s podStore) endpoint(namespace, name string) endpoint[*corev1.Pod] {
	return endpoint[*corev1.Pod]{client: s.client, namespace: namespace, resource: "pods", name: name}
}

func (s podStore) Get(ctx context.Context, namespace, name string) (*corev1.Pod, error) {
	var pod corev1.Pod
	switch err := s.endpoint(namespace, name).prepare(s.client.Get()).Name(name).Do(ctx).Into(&pod); {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, err
	}
	return &pod, nil
}

func (s podStore) Watch(ctx context.Context, namespace, name string, deliver func(*corev1.Pod)) error {
	return s.endpoint(namespace, name).watchObject(ctx, func(pod *corev1.Pod, deleted bool) {
		if deliver(pod); deleted {
			deliver(nil)
		}
	})
}
