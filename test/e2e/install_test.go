//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/kustomize/api/types"

	"github.com/stepdown/stepdown/test/kustomize"
)

const (
	// ownLabel is on everything that a case creates. The cases never select by it.
	ownLabel      = "stepdown-e2e"
	manualCleanup = "kubectl --kubeconfig <file> delete namespaces,clusterroles,clusterrolebindings -l " + ownLabel

	// crashAnnotation on a Pod becomes the content of its --crash-file.
	crashAnnotation = "crash"

	// stepTimeout only turns a hang into a report. It outlasts a Lease at OpenShift's timings.
	stepTimeout = 4 * time.Minute
)

// An installation is deploy/base under names that belong to one case.
type installation struct {
	t *testing.T
	// namespace holds the operator, and target the copy that it keeps.
	namespace, target string
	deployment        string
	budget            string
	recorder          recorder
	// created lists the objects that deleting the namespaces would not remove, and the namespaces.
	created []createdObject
}

type createdObject struct {
	api dynamic.ResourceInterface
	*unstructured.Unstructured
}

// An option changes the operator's container for one case.
type option func(*corev1.Container)

func withFlags(flags ...string) option {
	return func(c *corev1.Container) { c.Args = append(c.Args, flags...) }
}

func withoutFlag(name string) option {
	return func(c *corev1.Container) {
		c.Args = slices.DeleteFunc(c.Args, func(arg string) bool { return strings.HasPrefix(arg, name) })
	}
}

// install returns once a leader is working and its standby is ready.
func install(t *testing.T, options ...option) *installation {
	if running.Err() != nil {
		t.Fatal("interrupted")
	}
	id := "e2e-" + rand.String(5)
	in := &installation{t: t, namespace: "stepdown-" + id, target: "stepdown-" + id + "-copies"}
	objects, err := kustomize.RenderOverlay(types.Kustomization{
		Namespace: in.namespace, NameSuffix: "-" + id, Resources: []string{*base},
	})
	must(t, err)
	target := &unstructured.Unstructured{}
	target.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("Namespace"))
	target.SetName(in.target)

	t.Cleanup(in.uninstall)
	var deployment *unstructured.Unstructured
	for _, object := range append(objects, target) {
		switch object.GetKind() {
		case "Deployment":
			deployment = object
			continue
		case "PodDisruptionBudget":
			in.budget = object.GetName()
		}
		in.create(object)
	}

	in.record()
	in.create(in.customize(deployment, options))
	in.deployment = deployment.GetName()
	t.Cleanup(in.checkHistory)
	in.keepBusy()
	in.settled()
	return in
}

// customize sets the image, adds --crash-file, and applies a case's options.
func (in *installation) customize(object *unstructured.Unstructured, options []option) *unstructured.Unstructured {
	var deployment appsv1.Deployment
	must(in.t, runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &deployment))
	pod := &deployment.Spec.Template.Spec
	pod.Volumes = append(pod.Volumes, corev1.Volume{Name: "crash", VolumeSource: corev1.VolumeSource{
		DownwardAPI: &corev1.DownwardAPIVolumeSource{Items: []corev1.DownwardAPIVolumeFile{{
			Path: "request", FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.annotations['" + crashAnnotation + "']"},
		}}},
	}})
	container := &pod.Containers[0]
	container.Image = *image
	container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: "crash", MountPath: "/var/run/crash"})
	container.Args = append(container.Args, "--crash-file=/var/run/crash/request")
	for _, apply := range options {
		apply(container)
	}
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(&deployment)
	must(in.t, err)
	return &unstructured.Unstructured{Object: content}
}

// create fails if the name is taken, so a case never adopts somebody else's object.
// Ctrl-C does not cancel the request, because only its answer says what to delete.
func (in *installation) create(object *unstructured.Unstructured) {
	ctx, cancel := context.WithTimeout(context.Background(), stepTimeout)
	defer cancel()
	kind := object.GroupVersionKind()
	mapping, err := mapper.RESTMapping(kind.GroupKind(), kind.Version)
	must(in.t, err)
	if mapping.Scope == meta.RESTScopeRoot {
		object.SetNamespace("")
	}
	must(in.t, unstructured.SetNestedField(object.Object, "true", "metadata", "labels", ownLabel))

	api := dynamicClient.Resource(mapping.Resource).Namespace(object.GetNamespace())
	stored, err := api.Create(ctx, object, metav1.CreateOptions{})
	must(in.t, err)
	if mapping.Scope == meta.RESTScopeRoot {
		in.created = append(in.created, createdObject{api, stored})
	}
}

// stopOperator deletes the Deployment, and waits until its Pods have gone. It
// shortens their grace period, which a hung loop would use up.
func (in *installation) stopOperator() error {
	foreground := metav1.DeletePropagationForeground
	return retry(context.Background(), func(ctx context.Context) error {
		err := client.AppsV1().Deployments(in.namespace).Delete(ctx, in.deployment, metav1.DeleteOptions{PropagationPolicy: &foreground})
		if apierrors.IsNotFound(err) {
			return nil
		}
		return errors.Join(errors.New("the Deployment is still there"), err,
			client.CoreV1().Pods(in.namespace).DeleteCollection(ctx, *metav1.NewDeleteOptions(5), metav1.ListOptions{}))
	})
}

// uninstall deletes by UID what the case created, and waits until it has gone.
func (in *installation) uninstall() {
	err := retry(context.Background(), func(ctx context.Context) error {
		var left []error
		for _, object := range in.created {
			err := object.api.Delete(ctx, object.GetName(), *metav1.NewPreconditionDeleteOptions(string(object.GetUID())))
			if !apierrors.IsNotFound(err) {
				left = append(left, fmt.Errorf("%s %s is still there", object.GetKind(), object.GetName()), err)
			}
		}
		return errors.Join(left...)
	})
	if err != nil {
		in.t.Errorf("cannot clean up: %v\nFinish with: %s", err, manualCleanup)
	}
}

// retry calls try until it succeeds. At the timeout it returns try's last error.
func retry(ctx context.Context, try func(context.Context) error) error {
	var last error
	err := wait.PollUntilContextTimeout(ctx, 250*time.Millisecond, stepTimeout, true, func(ctx context.Context) (bool, error) {
		err := try(ctx)
		if ctx.Err() == nil {
			last = err
		}
		return err == nil, nil
	})
	if err != nil {
		return errors.Join(last, err)
	}
	return nil
}

// describe logs what explains a failure: each Pod's status and logs, and the Events.
func (in *installation) describe() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	for _, pod := range in.recorder.history().livePods() {
		status, _ := json.Marshal(pod.Status)
		in.t.Logf("status of %s: %s", pod.Name, status)
		for _, previous := range []bool{true, false} {
			if log, err := client.CoreV1().Pods(in.namespace).GetLogs(pod.Name, &corev1.PodLogOptions{Previous: previous}).DoRaw(ctx); err == nil {
				in.t.Logf("log of %s (previous container: %t):\n%s", pod.Name, previous, log)
			}
		}
	}
	if events, err := client.CoreV1().Events(in.namespace).List(ctx, metav1.ListOptions{FieldSelector: "type=Warning"}); err == nil {
		for _, event := range events.Items {
			in.t.Logf("warning about %s: %s", event.InvolvedObject.Name, event.Message)
		}
	}
}
