package peer

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
)

const (
	sourceLabel  = "mirror.example.com/source"
	toAnnotation = "mirror.example.com/to"
	fromKey      = "mirror.example.com/from"
)

// A Job mirrors the sources of one namespace.
type Job struct{ Namespace string }

// Sources selects the sources, within the Job's namespace.
func (Job) Sources() labels.Selector { return labels.Set{sourceLabel: "true"}.AsSelector() }

// Copies selects the copies, in all namespaces.
func (j Job) Copies() labels.Selector { return labels.Set{fromKey: j.Namespace}.AsSelector() }

// Affected returns the copies to reconcile after a change to a source or a copy.
func (j Job) Affected(changed metav1.Object) (copies []types.NamespacedName) {
	if changed.GetNamespace() != j.Namespace {
		return []types.NamespacedName{{Namespace: changed.GetNamespace(), Name: changed.GetName()}}
	}
	for target := range strings.FieldsFuncSeq(changed.GetAnnotations()[toAnnotation], func(r rune) bool { return r == ',' }) {
		copies = append(copies, types.NamespacedName{Namespace: target, Name: changed.GetName()})
	}
	return copies
}

// CopyOf returns a new copy of source, which has no namespace yet.
func (j Job) CopyOf(source *corev1.ConfigMap) *corev1.ConfigMap {
	from := map[string]string{fromKey: j.Namespace}
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: source.Name, Labels: from, Annotations: from}, Data: source.Data}
}

// A Reconciler does the mirror job for both peers. It makes the same requests as
// the demo operator does for the well-formed sources that the harness writes.
type Reconciler struct {
	Job
	Client corev1client.ConfigMapsGetter
	// Cached reads a source or a copy from the peer's cache.
	Cached func(context.Context, types.NamespacedName) (*corev1.ConfigMap, error)
	// PatchTimeout, if set, turns updates into patches that carry no resourceVersion
	// and are given up after this long.
	PatchTimeout time.Duration
}

// Reconcile makes at most one write, to the copy that key names.
func (r Reconciler) Reconcile(ctx context.Context, key types.NamespacedName) error {
	err := r.sync(ctx, key)
	if ctx.Err() != nil || apierrors.IsConflict(err) {
		// The next leader will do the work, or an event will queue the key again.
		return nil
	}
	return err
}

func (r Reconciler) sync(ctx context.Context, key types.NamespacedName) error {
	source, sourceErr := ifFound(r.Cached(ctx, types.NamespacedName{Namespace: r.Namespace, Name: key.Name}))
	existing, existingErr := ifFound(r.Cached(ctx, key))
	err := errors.Join(sourceErr, existingErr)
	wanted := source != nil && slices.Contains(r.Affected(source), key)
	configMaps := r.Client.ConfigMaps(key.Namespace)
	if err == nil && wanted && existing == nil {
		existing, err = ifFound(configMaps.Get(ctx, key.Name, metav1.GetOptions{}))
	}

	switch {
	case err != nil:
	case !wanted && existing != nil:
		unchanged := &metav1.Preconditions{UID: &existing.UID, ResourceVersion: &existing.ResourceVersion}
		_, err = ifFound(nil, configMaps.Delete(ctx, key.Name, metav1.DeleteOptions{Preconditions: unchanged}))
	case wanted && existing == nil:
		_, err = configMaps.Create(ctx, r.CopyOf(source), metav1.CreateOptions{})
	case !wanted || maps.Equal(existing.Data, source.Data):
	case r.PatchTimeout > 0:
		ctx, cancel := context.WithTimeout(ctx, r.PatchTimeout)
		defer cancel()
		patch, _ := json.Marshal(corev1.ConfigMap{Data: source.Data}) // It holds nothing that can fail.
		_, err = configMaps.Patch(ctx, key.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	default:
		existing = existing.DeepCopy()
		existing.Data = source.Data
		_, err = configMaps.Update(ctx, existing, metav1.UpdateOptions{})
	}
	return err
}

// ifFound turns NotFound into a nil ConfigMap.
func ifFound(configMap *corev1.ConfigMap, err error) (*corev1.ConfigMap, error) {
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return configMap, err
}
