package main

import (
	"errors"
	"reflect"
	"slices"
	"testing"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var job = mirrorJob{namespace: "home"}

func key(namespace string) types.NamespacedName {
	return types.NamespacedName{Namespace: namespace, Name: "settings"}
}

func source(to string) *corev1.ConfigMap {
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: "home", Name: "settings", Annotations: map[string]string{toAnnotation: to}},
		Data:       map[string]string{"colour": "green"},
		BinaryData: map[string][]byte{"logo": {1}},
	}
}

func TestTargetsMayBeSpeltLoosely(t *testing.T) {
	got := job.affected(source(" a,,b\r\n\tc ,\n"))
	if want := []types.NamespacedName{key("a"), key("b"), key("c")}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestBadTargetAffectsItselfOnly(t *testing.T) {
	for namespace, want := range map[string]struct{ wanted, fails bool }{
		"a": {wanted: true}, "other": {}, "home": {fails: true}, "No/Such": {fails: true},
	} {
		if wanted, err := job.wants(source("home,No/Such,a"), key(namespace)); wanted != want.wanted || (err != nil) != want.fails {
			t.Errorf("%s: got %v and %v, want %+v", namespace, wanted, err, want)
		}
	}
}

func TestPlan(t *testing.T) {
	next, faithful, err := job.plan(key("a"), source("a"), nil)
	if next != doCreate || err != nil || !reflect.DeepEqual(faithful.Data, source("a").Data) {
		t.Fatalf("with no copy: got %v, %v and %v", next, faithful, err)
	}

	for name, tc := range map[string]struct {
		edit             func(*corev1.ConfigMap)
		wanted, unwanted action
		err              error
	}{
		"faithful":           {func(*corev1.ConfigMap) {}, doNothing, doDelete, nil},
		"labelled by others": {func(c *corev1.ConfigMap) { c.Labels["team"] = "web" }, doNothing, doDelete, nil},
		"edited":             {func(c *corev1.ConfigMap) { c.Data["size"] = "9" }, doUpdate, doDelete, nil},
		"binary edited":      {func(c *corev1.ConfigMap) { c.BinaryData["logo"][0]++ }, doUpdate, doDelete, nil},
		"unlabelled":         {func(c *corev1.ConfigMap) { c.Labels = nil }, doUpdate, doDelete, nil},
		"frozen":             {func(c *corev1.ConfigMap) { c.Data, c.Immutable = nil, new(true) }, doDelete, doDelete, nil},
		"foreign":            {func(c *corev1.ConfigMap) { c.Labels, c.Annotations = nil, nil }, doNothing, doNothing, errForeign},
		"another operator's": {func(c *corev1.ConfigMap) { c.Labels[fromKey] = "elsewhere" }, doNothing, doNothing, errForeign},
	} {
		existing := faithful.DeepCopy()
		tc.edit(existing)
		before := existing.DeepCopy()

		next, object, err := job.plan(key("a"), source("a"), existing)
		if next != tc.wanted || !errors.Is(err, tc.err) || next == doUpdate && !reflect.DeepEqual(object, faithful) {
			t.Errorf("%s: got %v, %v and %v", name, next, object, err)
		}
		if next, _, err = job.plan(key("a"), nil, existing); next != tc.unwanted || err != nil {
			t.Errorf("%s, with no source: got %v and %v", name, next, err)
		}
		if !reflect.DeepEqual(existing, before) {
			t.Errorf("%s: the cached object was changed", name)
		}
	}
}
