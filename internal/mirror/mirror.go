// Package mirror decides what the example operators do: keep copies of labelled
// ConfigMaps in other namespaces. It makes no requests.
//
// The unit of work is one copy, so trouble with one never holds up another.
package mirror

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"
)

const (
	sourceLabel  = "mirror.example.com/source"
	toAnnotation = "mirror.example.com/to"

	// fromKey marks a copy with its source's namespace. It is a label, to select
	// by, and an annotation, by which a copy that has lost the label is known.
	fromKey = "mirror.example.com/from"
)

// A Job mirrors the sources of one namespace.
type Job struct{ Namespace string }

// Sources selects the sources, within the Job's namespace.
func (Job) Sources() labels.Selector { return labels.Set{sourceLabel: "true"}.AsSelector() }

// Copies selects the copies, in all namespaces.
func (j Job) Copies() labels.Selector { return labels.Set{fromKey: j.Namespace}.AsSelector() }

// Affected returns the copies that a change to a source or a copy bears on.
func (j Job) Affected(changed metav1.Object) (copies []types.NamespacedName) {
	if changed.GetNamespace() != j.Namespace {
		return []types.NamespacedName{{Namespace: changed.GetNamespace(), Name: changed.GetName()}}
	}
	separates := func(r rune) bool { return r == ',' || unicode.IsSpace(r) }
	for target := range strings.FieldsFuncSeq(changed.GetAnnotations()[toAnnotation], separates) {
		copies = append(copies, types.NamespacedName{Namespace: target, Name: changed.GetName()})
	}
	return copies
}

// Wants reports whether source, which may be nil, asks for the copy key. It is an
// error if that copy could never exist.
func (j Job) Wants(source *corev1.ConfigMap, key types.NamespacedName) (bool, error) {
	switch {
	case source == nil || !slices.Contains(j.Affected(source), key):
		return false, nil
	case key.Namespace == j.Namespace:
		return false, fmt.Errorf("a source cannot be copied onto itself: take its own namespace out of %s", toAnnotation)
	case len(validation.IsDNS1123Label(key.Namespace)) > 0:
		return false, fmt.Errorf("%.80q cannot be the name of a namespace: correct the source's %s", key.Namespace, toAnnotation)
	}
	return true, nil
}

// An Action is the one write that brings a copy closer to what is wanted.
type Action int

// The actions.
const (
	Nothing Action = iota
	Create
	Update
	Delete
)

var errForeign = errors.New("a ConfigMap that is not a copy is in the way: remove it, or take its namespace out of " + toAnnotation)

// Plan says what to do with which object. source is nil if no copy is wanted at
// key, and existing is nil if nothing is there. Neither is changed.
func (j Job) Plan(key types.NamespacedName, source, existing *corev1.ConfigMap) (Action, *corev1.ConfigMap, error) {
	owned := existing != nil && j.owns(existing)
	switch {
	case source == nil && owned:
		return Delete, existing, nil
	case source == nil:
		return Nothing, nil, nil
	case existing == nil:
		return Create, j.fill(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name}}, source), nil
	case !owned:
		return Nothing, nil, errForeign
	}

	sameData := maps.Equal(existing.Data, source.Data) && maps.EqualFunc(existing.BinaryData, source.BinaryData, bytes.Equal)
	switch {
	case sameData && existing.Labels[fromKey] == j.Namespace && existing.Annotations[fromKey] == j.Namespace:
		return Nothing, nil, nil
	case !sameData && ptr.Deref(existing.Immutable, false):
		return Delete, existing, nil // and its deletion brings it back to be created
	}
	return Update, j.fill(existing.DeepCopy(), source), nil
}

func (j Job) owns(configMap *corev1.ConfigMap) bool {
	from, labelled := configMap.Labels[fromKey]
	if !labelled {
		from = configMap.Annotations[fromKey]
	}
	return from == j.Namespace && configMap.Namespace != j.Namespace
}

func (j Job) fill(target, source *corev1.ConfigMap) *corev1.ConfigMap {
	metav1.SetMetaDataLabel(&target.ObjectMeta, fromKey, j.Namespace)
	metav1.SetMetaDataAnnotation(&target.ObjectMeta, fromKey, j.Namespace)
	source = source.DeepCopy()
	target.Data, target.BinaryData = source.Data, source.BinaryData
	return target
}
