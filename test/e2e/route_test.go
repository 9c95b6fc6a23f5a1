//go:build e2e

package e2e

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	routedService = "reports"
	routeLabel    = "route.stepdown/" + routedService
)

func TestRolloutWithALeaderRoute(t *testing.T) {
	in := install(t, withFlags("--leader-service="+routedService))
	endpoints := in.addRoute()
	awaitRoute := func() {
		leader, _ := in.settled()
		in.await("the Service reaches only "+leader.pod(), func(history) bool {
			seen := endpoints()
			return len(seen) > 0 && slices.Equal(last(seen), []string{leader.pod()})
		})
	}
	awaitRoute()
	in.rollOut()
	awaitRoute()

	h := in.recorder.history()
	var leaders []string
	for _, term := range h.terms() {
		leaders = append(leaders, term.pod())
	}
	reached := slices.CompactFunc(endpoints(), slices.Equal)
	t.Logf("the leaders were %q, and the Service reached %q", leaders, reached)
	for _, pods := range reached {
		if len(pods) == 0 {
			continue
		}
		// A short term may end before the endpoint controller has seen it.
		i := slices.Index(leaders, pods[0])
		if len(pods) > 1 || i < 0 {
			t.Fatalf("the Service reached %q, when the leaders to come were %q", pods, leaders)
		}
		leaders = leaders[i:]
	}
}

// addRoute creates the Service and the route's rights. The returned function gives the Pods
// that the Service has reached, for each version of its endpoints so far.
func (in *installation) addRoute() (endpoints func() [][]string) {
	meta, template := metav1.ObjectMeta{Name: routedService}, last(in.recorder.history().pods).object
	role, roleErr := client.RbacV1().Roles(in.namespace).Create(running, &rbacv1.Role{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{
		{APIGroups: []string{""}, Resources: []string{"pods"}, Verbs: []string{"list", "patch"}},
		{APIGroups: []string{""}, Resources: []string{"services"}, ResourceNames: []string{routedService}, Verbs: []string{"get"}},
	}}, metav1.CreateOptions{})
	_, bindingErr := client.RbacV1().RoleBindings(in.namespace).Create(running, &rbacv1.RoleBinding{
		ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: meta.Name},
		Subjects: []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Name: template.Spec.ServiceAccountName}},
	}, metav1.CreateOptions{})
	_, serviceErr := client.CoreV1().Services(in.namespace).Create(running, &corev1.Service{ObjectMeta: meta, Spec: corev1.ServiceSpec{
		Selector: map[string]string{routeLabel: "leader"}, Ports: []corev1.ServicePort{{Port: 8081}},
	}}, metav1.CreateOptions{})
	must(in.t, roleErr, bindingErr, serviceErr)

	var versions []version[*discoveryv1.EndpointSlice]
	follow(in, &versions, client.DiscoveryV1().EndpointSlices(in.namespace).Watch, "", role.ResourceVersion)
	return func() (seen [][]string) {
		in.recorder.mu.Lock()
		defer in.recorder.mu.Unlock()
		for _, v := range versions {
			if v.object.Labels[discoveryv1.LabelServiceName] != routedService {
				continue
			}
			var pods []string
			for _, endpoint := range v.object.Endpoints {
				if is := endpoint.Conditions.Serving; is != nil && *is {
					pods = append(pods, endpoint.TargetRef.Name)
				}
			}
			seen = append(seen, pods)
		}
		return seen
	}
}
