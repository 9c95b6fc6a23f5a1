package integration

import (
	"maps"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

var foreignData = map[string]string{"owner": "somebody else"}

func createForeign(s *harness.Scenario, namespace, name string) {
	foreign := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: foreignData}
	_, err := s.Outsider.CoreV1().ConfigMaps(namespace).Create(s.Context(), foreign, metav1.CreateOptions{})
	s.Must(err)
}

func createNamespace(s *harness.Scenario, name string) {
	_, err := s.Outsider.CoreV1().Namespaces().Create(s.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	s.Must(err)
}

func TestCopiesFollowTheirSource(t *testing.T) {
	forEach(t, operators, lasting, func(t *testing.T, s *harness.Scenario) {
		const name = "followed"
		second := s.Target + "-2"
		createNamespace(s, second)
		a := s.Leader("a")
		// after makes a change, and returns the write that answers it in a namespace.
		after := func(namespace string, change func(), verbs ...string) proxy.Request {
			t.Helper()
			before := time.Now()
			change()
			return a.Awaits(before, proxy.Object(namespace, name), proxy.Verb(verbs...), proxy.Succeeded)
		}

		s.Edit(name, " "+s.Target, "\n"+second, "", s.Target)
		want := a.Awaits(ever, proxy.Object(s.Target, name), proxy.Write, proxy.Succeeded).Stored.ConfigMap.Data
		a.Awaits(ever, proxy.Object(second, name), proxy.Write, proxy.Succeeded)

		repair := after(s.Target, func() {
			_, err := s.Outsider.CoreV1().ConfigMaps(s.Target).
				Patch(s.Context(), name, types.MergePatchType, []byte(`{"data":{"extra":"1"}}`), metav1.PatchOptions{})
			s.Must(err)
		}, "update", "patch")
		if got := repair.Stored.ConfigMap.Data; !maps.Equal(got, want) {
			t.Errorf("the repaired copy holds %v, want %v", got, want)
		}
		after(s.Target, func() { deleteConfigMap(s, s.Target, name) }, "create", "patch")
		after(second, func() { s.Edit(name) }, "delete")
		after(s.Target, func() { deleteConfigMap(s, s.Namespace, name) }, "delete")
		s.Settle()
	})
}

func TestSuccessorWritesNothingWhenNothingDiffers(t *testing.T) {
	forEach(t, operators, lasting, func(_ *testing.T, s *harness.Scenario) {
		a, b := s.Leader("a"), s.Standby("b")
		a.Send(syscall.SIGTERM)
		a.Exits(0)
		b.Logs("Phase changed", "phase", "leading")
		b.Renews(2)
		s.Never("it rewrote a good copy", b.Sent, s.Copy)
		s.Settle()
	})
}

func TestBadTargetAffectsOnlyItsOwnCopy(t *testing.T) {
	forEach(t, operators, lasting, func(_ *testing.T, s *harness.Scenario) {
		const name = "troubled"
		missing, occupied := s.Target+"-missing", s.Target+"-occupied"
		createNamespace(s, occupied)
		createForeign(s, occupied, name)
		a := s.Leader("a")

		for range 2 {
			version := s.Edit(name, "Not/A_Namespace", missing, occupied, s.Namespace, s.Target)
			a.Awaits(ever, proxy.Object(s.Target, name), proxy.Succeeded, harness.AtLeast(version))
			a.Works()
		}
		a.Says("Not/A_Namespace")
		a.Says(occupied)
		createNamespace(s, missing)
		a.Awaits(ever, proxy.Object(missing, name), proxy.Write, proxy.Succeeded)

		deleteConfigMap(s, s.Namespace, name)
		for _, namespace := range []string{s.Target, missing} {
			a.Awaits(ever, proxy.Object(namespace, name), proxy.Verb("delete"), proxy.Succeeded)
		}
		s.Settle()
		for _, namespace := range []string{occupied, s.Namespace} {
			s.Never("it touched what is not its copy", a.Sent, proxy.Object(namespace, name), proxy.Write, proxy.Succeeded)
		}
	})
}
