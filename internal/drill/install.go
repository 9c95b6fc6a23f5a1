package drill

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stepdown/stepdown/internal/drill/manifest"
	"github.com/stepdown/stepdown/internal/drill/plain"
)

// needAPod has the kinds that make the API server call a Pod. The drill's own control plane
// runs none, so they would make its requests fail.
var needAPod = []string{"ValidatingWebhookConfiguration", "MutatingWebhookConfiguration", "APIService"}

// install applies the objects of --apply. They may be a whole chart, so on the drill's own
// control plane it leaves out what cannot work there, and returns what that was.
func (c *cluster) install(ctx context.Context, objects []manifest.Object) (leftOut []string, _ error) {
	if len(objects) > 0 {
		fmt.Fprintf(c.progress, "Applying %s.\n", plain.Count(len(objects), "object"))
	}
	leaveOut := func(format string, o manifest.Object) {
		leftOut = append(leftOut, fmt.Sprintf(format, o))
		fmt.Fprintf(c.progress, "  Left out "+format+".\n", o)
	}
	for _, o := range manifest.InOrder(objects) {
		if c.own != nil && slices.Contains(needAPod, o.GetKind()) {
			leaveOut("%s, which needs a Pod", o)
			continue
		}
		strategy, _, _ := unstructured.NestedString(o.Object, "spec", "conversion", "strategy")
		if c.own != nil && o.GetKind() == "CustomResourceDefinition" && strategy == "Webhook" {
			unstructured.RemoveNestedField(o.Object, "spec", "conversion")
			leaveOut("the conversion webhook of %s, which needs a Pod", o)
		}
		switch _, err := c.apply(ctx, o); {
		case errors.Is(err, manifest.ErrExists):
			fmt.Fprintf(c.progress, "%s is in the cluster already, and is left as it is.\n", o)
		case errors.Is(err, manifest.ErrNotServed) && c.own != nil:
			leaveOut("%s, whose kind has no CRD here", o)
		case err != nil:
			return nil, err
		}
	}
	return leftOut, c.provide(ctx, c.namespace)
}

func (c *cluster) apply(ctx context.Context, o manifest.Object) (manifest.Stored, error) {
	if err := c.provide(ctx, c.namespace, o.GetNamespace()); err != nil {
		return manifest.Stored{}, err
	}
	return c.applier.Apply(ctx, o)
}

// provide creates missing namespaces on the drill's own control plane, since charts
// rarely have their own.
func (c *cluster) provide(ctx context.Context, namespaces ...string) error {
	for _, name := range namespaces {
		if c.own == nil || name == "" || c.provided[name] {
			continue
		}
		_, err := c.client.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
		if err == nil {
			fmt.Fprintf(c.progress, "  Created the namespace %s.\n", name)
		} else if !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("cannot create a namespace: %s", plain.Line(err.Error()))
		}
		c.provided[name] = true
	}
	return nil
}
