package ctrlruntime

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
)

// addTenant adds a group whose index finds the ConfigMaps with a prefix. Every such
// index has the same name and the same code. The channel gets the setup's first result.
func (w *world) addTenant(group, prefix string) <-chan error {
	result := make(chan error, 1)
	w.must(w.Group(group, nil, func(mgr manager.Manager) error {
		err := mgr.GetFieldIndexer().IndexField(w.t.Context(), &corev1.ConfigMap{}, "tenant", func(obj client.Object) []string {
			if strings.HasPrefix(obj.GetName(), prefix) {
				return []string{"mine"}
			}
			return nil
		})
		select {
		case result <- err:
		default:
		}
		return err
	}))
	return result
}

func (w *world) expectConflict(err error, part string) {
	w.t.Helper()
	if err == nil || !strings.Contains(err.Error(), "conflict") || !strings.Contains(err.Error(), part) {
		w.t.Errorf("got %v, want a conflict with %q", err, part)
	}
}

func TestTwoGroupsCannotHaveOneIndex(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		w.start()
		w.must(<-w.addTenant("a", "red"))
		w.expectConflict(<-w.addTenant("b", "blue"), `group "a"`)
		w.finish()
	})
}

func TestAnIndexThatOutlivesItsGroupPassesOnlyToAFunctionThatAgrees(t *testing.T) {
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.api.create("configmaps", "red-1")
		w.watch("keeps-the-informer", w.GetCache(), &corev1.ConfigMap{})
		w.start()
		w.must(<-w.addTenant("a", "red"))
		w.expect()
		w.stopGroup("a")

		w.expectConflict(<-w.addTenant("a", "blue"), "other values")
		w.stopGroup("a")

		// These two agree on the objects so far. For the next one, the new function decides.
		w.must(<-w.addTenant("b", "r"))
		w.api.create("configmaps", "rose")
		time.Sleep(time.Second)
		var found corev1.ConfigMapList
		if w.must(w.GetClient().List(t.Context(), &found, client.MatchingFields{"tenant": "mine"})); len(found.Items) != 2 {
			t.Errorf("the index finds %d objects, want red-1 and rose", len(found.Items))
		}
		w.finish()
	})
}
