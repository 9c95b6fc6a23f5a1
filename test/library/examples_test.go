package library

import (
	"maps"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

func TestMinimalSweepsOnlyWhileLeading(t *testing.T) {
	t.Parallel()
	s := harness.New(t, minimal, lasting...)
	grant(s, rbacv1.PolicyRule{APIGroups: []string{""}, Resources: []string{"configmaps"}, Verbs: []string{"deletecollection"}})
	configMaps := s.Outsider.CoreV1().ConfigMaps(s.Namespace)
	a := s.Start("a")
	a.Awaits(ever, proxy.Resource("configmaps"), proxy.Write, proxy.Succeeded)
	b := s.Standby("b")
	s.Never("the standby swept", b.Sent, proxy.Resource("configmaps"))

	s.Must(second(configMaps.Create(s.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "old", Labels: map[string]string{"example.com/expired": ""}}}, create)))
	a.Send(syscall.SIGTERM)
	a.Exits(0)
	b.Awaits(ever, proxy.Resource("configmaps"), proxy.Write, proxy.Succeeded)
	if left, err := configMaps.List(s.Context(), metav1.ListOptions{}); err != nil || len(left.Items) != 1 || left.Items[0].Name == "old" {
		t.Errorf("got %v and %v, want only the ConfigMap that has not expired", left, err)
	}
}

func TestStagedStepsDownWhenItsSettingChanges(t *testing.T) {
	t.Parallel()
	s := harness.New(t, staged, lasting...)
	configMaps := s.Outsider.CoreV1().ConfigMaps(s.Namespace)
	payload := func(version string) map[string]string {
		return map[string]string{"network": version, "storage": version, "console": version}
	}
	for channel, version := range map[string]string{"stable": "1", "fast": "2"} {
		s.Must(second(configMaps.Create(s.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "payload-" + channel}, Data: payload(version)}, create)))
	}
	status := func(version, state string) proxy.Match {
		want := payload(version)
		want["state"] = state
		return func(r proxy.Request) bool {
			return r.Stored.ConfigMap != nil && maps.Equal(r.Stored.ConfigMap.Data, want)
		}
	}

	a := s.Start("a")
	a.Awaits(ever, status("1", "running"))
	b := s.Standby("b")
	s.Must(second(configMaps.Update(s.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "settings"}, Data: map[string]string{"channel": "fast"}}, metav1.UpdateOptions{})))
	a.Exits(0)
	b.Exits(0)
	a.Says("Shutdown begins", "the channel has changed")
	for _, part := range []string{"network", "storage", "console"} {
		a.Logs("Goroutine collected", "name", "payload/"+part)
	}
	if final, release := a.Awaits(ever, status("1", "stopped")), a.Awaits(ever, proxy.Release); !final.Answered.Before(release.Arrived) {
		t.Errorf("%s came before the answer to %s", release, final)
	}
	s.Start("c").Awaits(ever, status("2", "running"))
}
