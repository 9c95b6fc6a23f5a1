package mirror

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

var job = Job{Namespace: "home"}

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
	got := job.Affected(source(" a,,b\r\n\tc ,\n"))
	if want := []types.NamespacedName{key("a"), key("b"), key("c")}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestBadTargetAffectsItselfOnly(t *testing.T) {
	for namespace, want := range map[string]struct{ wanted, fails bool }{
		"a": {wanted: true}, "other": {}, "home": {fails: true}, "No/Such": {fails: true},
	} {
		if wanted, err := job.Wants(source("home,No/Such,a"), key(namespace)); wanted != want.wanted || (err != nil) != want.fails {
			t.Errorf("%s: got %v and %v, want %+v", namespace, wanted, err, want)
		}
	}
}

func TestPlan(t *testing.T) {
	action, faithful, err := job.Plan(key("a"), source("a"), nil)
	if action != Create || err != nil || !reflect.DeepEqual(faithful.Data, source("a").Data) {
		t.Fatalf("with no copy: got %v, %v and %v", action, faithful, err)
	}

	for name, tc := range map[string]struct {
		edit             func(*corev1.ConfigMap)
		wanted, unwanted Action
		err              error
	}{
		"faithful":           {func(*corev1.ConfigMap) {}, Nothing, Delete, nil},
		"labelled by others": {func(c *corev1.ConfigMap) { c.Labels["team"] = "web" }, Nothing, Delete, nil},
		"edited":             {func(c *corev1.ConfigMap) { c.Data["size"] = "9" }, Update, Delete, nil},
		"binary edited":      {func(c *corev1.ConfigMap) { c.BinaryData["logo"][0]++ }, Update, Delete, nil},
		"unlabelled":         {func(c *corev1.ConfigMap) { c.Labels = nil }, Update, Delete, nil},
		"frozen":             {func(c *corev1.ConfigMap) { c.Data, c.Immutable = nil, new(true) }, Delete, Delete, nil},
		"foreign":            {func(c *corev1.ConfigMap) { c.Labels, c.Annotations = nil, nil }, Nothing, Nothing, errForeign},
		"another operator's": {func(c *corev1.ConfigMap) { c.Labels[fromKey] = "elsewhere" }, Nothing, Nothing, errForeign},
	} {
		existing := faithful.DeepCopy()
		tc.edit(existing)
		before := existing.DeepCopy()

		action, object, err := job.Plan(key("a"), source("a"), existing)
		if action != tc.wanted || !errors.Is(err, tc.err) || action == Update && !reflect.DeepEqual(object, faithful) {
			t.Errorf("%s: got %v, %v and %v", name, action, object, err)
		}
		if action, _, err = job.Plan(key("a"), nil, existing); action != tc.unwanted || err != nil {
			t.Errorf("%s, with no source: got %v and %v", name, action, err)
		}
		if !reflect.DeepEqual(existing, before) {
			t.Errorf("%s: the cached object was changed", name)
		}
	}
}
