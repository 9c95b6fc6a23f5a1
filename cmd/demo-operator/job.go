package main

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

	// fromKey marks a copy with its source's namespace. The informer selects by
	// the label. The annotation identifies a copy whose label was removed.
	fromKey = "mirror.example.com/from"
)

// A mirrorJob decides how to mirror the sources of one namespace. It makes no
// requests. The unit of work is one copy, so trouble with one never holds up another.
type mirrorJob struct{ namespace string }

// sources selects the sources, within the job's namespace.
func (mirrorJob) sources() labels.Selector { return labels.Set{sourceLabel: "true"}.AsSelector() }

// copies selects the copies, in all namespaces.
func (j mirrorJob) copies() labels.Selector { return labels.Set{fromKey: j.namespace}.AsSelector() }

// affected returns the copies to reconcile after a change to a source or a copy.
func (j mirrorJob) affected(changed metav1.Object) (copies []types.NamespacedName) {
	if changed.GetNamespace() != j.namespace {
		return []types.NamespacedName{{Namespace: changed.GetNamespace(), Name: changed.GetName()}}
	}
	separates := func(r rune) bool { return r == ',' || unicode.IsSpace(r) }
	for target := range strings.FieldsFuncSeq(changed.GetAnnotations()[toAnnotation], separates) {
		copies = append(copies, types.NamespacedName{Namespace: target, Name: changed.GetName()})
	}
	return copies
}

// wants reports whether source, which may be nil, asks for the copy key. It is an
// error if that copy could never exist.
func (j mirrorJob) wants(source *corev1.ConfigMap, key types.NamespacedName) (bool, error) {
	switch {
	case source == nil || !slices.Contains(j.affected(source), key):
		return false, nil
	case key.Namespace == j.namespace:
		return false, fmt.Errorf("a source cannot be copied onto itself: take its own namespace out of %s", toAnnotation)
	case len(validation.IsDNS1123Label(key.Namespace)) > 0:
		return false, fmt.Errorf("%.80q cannot be the name of a namespace: correct the source's %s", key.Namespace, toAnnotation)
	}
	return true, nil
}

// An action is the one write that brings a copy closer to what is wanted.
type action int

const (
	doNothing action = iota
	doCreate
	doUpdate
	doDelete
)

var errForeign = errors.New("a ConfigMap that is not a copy is in the way: remove it, or take its namespace out of " + toAnnotation)

// plan says what to do with which object. source is nil if no copy is wanted at
// key, and existing is nil if nothing is there. Neither is changed.
func (j mirrorJob) plan(key types.NamespacedName, source, existing *corev1.ConfigMap) (action, *corev1.ConfigMap, error) {
	owned := existing != nil && j.owns(existing)
	switch {
	case source == nil && owned:
		return doDelete, existing, nil
	case source == nil:
		return doNothing, nil, nil
	case existing == nil:
		return doCreate, j.fill(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name}}, source), nil
	case !owned:
		return doNothing, nil, errForeign
	}

	sameData := maps.Equal(existing.Data, source.Data) && maps.EqualFunc(existing.BinaryData, source.BinaryData, bytes.Equal)
	switch {
	case sameData && existing.Labels[fromKey] == j.namespace && existing.Annotations[fromKey] == j.namespace:
		return doNothing, nil, nil
	case !sameData && ptr.Deref(existing.Immutable, false):
		return doDelete, existing, nil // The deletion queues the key again, and the copy is then created.
	}
	return doUpdate, j.fill(existing.DeepCopy(), source), nil
}

func (j mirrorJob) owns(configMap *corev1.ConfigMap) bool {
	from, labelled := configMap.Labels[fromKey]
	if !labelled {
		from = configMap.Annotations[fromKey]
	}
	return from == j.namespace && configMap.Namespace != j.namespace
}

func (j mirrorJob) fill(target, source *corev1.ConfigMap) *corev1.ConfigMap {
	metav1.SetMetaDataLabel(&target.ObjectMeta, fromKey, j.namespace)
	metav1.SetMetaDataAnnotation(&target.ObjectMeta, fromKey, j.namespace)
	source = source.DeepCopy()
	target.Data, target.BinaryData = source.Data, source.BinaryData
	return target
}
