package leaderroute

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
)

// A label is the one by which a Service finds the leader. Its methods are the route's requests.
type label struct {
	client                  corev1client.CoreV1Interface
	namespace, service, pod string
}

func (l label) key() string { return "route.stepdown/" + l.service }

func (l label) String() string { return l.key() + "=leader" }

// set gives the label a JSON value on one Pod.
func (l label) set(ctx context.Context, pod, value string) (*corev1.Pod, error) {
	if pod == "" {
		return nil, problem{"NoPodName", fmt.Errorf("no Pod is known for the label %s: set POD_NAME from the downward API field metadata.name", l)}
	}
	patch := fmt.Appendf(nil, `{"metadata":{"labels":{%q:%s}}}`, l.key(), value)
	return l.client.Pods(l.namespace).Patch(ctx, pod, types.MergePatchType, patch, metav1.PatchOptions{})
}

func (l label) remove(ctx context.Context, pod string) error {
	if _, err := l.set(ctx, pod, "null"); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

// strip takes the label off the chosen Pods. It returns a Pod that keeps it, if there is one.
func (l label) strip(ctx context.Context, chosen func(pod string) bool) (kept *corev1.Pod, _ error) {
	if l.namespace == "" {
		return nil, problem{"NoPod", fmt.Errorf("this is not a Pod, so the Service %s has no namespace: set POD_NAMESPACE", l.service)}
	}
	labelled, err := l.client.Pods(l.namespace).List(ctx, metav1.ListOptions{LabelSelector: l.String()})
	if err != nil {
		return nil, err
	}
	for _, p := range labelled.Items {
		if !chosen(p.Name) {
			kept = &p
		} else if err := l.remove(ctx, p.Name); err != nil {
			return nil, err
		}
	}
	return kept, nil
}

// claim leaves the label on this Pod and no other, and checks that the Service selects it. It
// puts the label on last, so that a failure never leaves a route to two replicas.
func (l label) claim(ctx context.Context) error {
	own, err := l.strip(ctx, func(pod string) bool { return pod != l.pod })
	if err == nil && own == nil {
		own, err = l.set(ctx, l.pod, `"leader"`)
	}
	if apierrors.IsNotFound(err) {
		return problem{"NoPod", fmt.Errorf("%w in the namespace %s: set POD_NAME from the downward API field metadata.name", err, l.namespace)}
	} else if err != nil {
		return err
	}

	service, err := l.client.Services(l.namespace).Get(ctx, l.service, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return problem{"NoService", fmt.Errorf("%w: create it in the namespace %s, with %s in its selector", err, l.namespace, l)}
	case err != nil:
		return err
	case service.Spec.Selector[l.key()] == "" || !labels.SelectorFromSet(service.Spec.Selector).Matches(labels.Set(own.Labels)):
		return problem{"WrongSelector", fmt.Errorf("the selector %q must include %s, and match the Pod %s", labels.Set(service.Spec.Selector), l, l.pod)}
	}
	return nil
}
