// Package production tests, with real processes on a real API server, what the
// demo operator needs in order to live in a real cluster: timings, old locks,
// conditions, logs, secure metrics and its manifests.
package production

import (
	"context"
	"errors"
	"flag"
	"strings"
	"testing"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

const (
	// shortLease is only for tests that wait for a lease to run out, since a
	// machine that stalls for as long makes a healthy leader lose it.
	shortLease = 10 * time.Second
	// longLease outlasts any test, so a takeover proves that there was a release.
	longLease = 10 * time.Minute
)

var lasting = timings(longLease)

func timings(leaseDuration time.Duration) []string {
	return harness.Timings(leaseDuration, leaseDuration-2*time.Second, time.Second)
}

// ever is the time since which everything has happened.
var ever time.Time

func TestMain(m *testing.M) {
	// The tests mostly wait, so the number of cores is too low a default.
	_ = flag.Set("test.parallel", "8")
	harness.Main(m, controlplane.Options{GarbageCollector: true}, harness.DemoOperator, oldRelease, customized, cobraExample, routeExample, harness.StockManager)
}

// parallel returns a scenario of the demo operator for a test that leaves the
// cluster as a whole alone.
func parallel(t *testing.T, args ...string) *harness.Scenario {
	t.Parallel()
	return harness.New(t, harness.DemoOperator, args...)
}

// addOutsider prepares a replica that the checker leaves alone, since it does not
// hold the scenario's Lease.
func addOutsider(t *testing.T, s *harness.Scenario, name string, args ...string) *harness.Actor {
	p, err := proxy.Start(history.Outsider, s.Account, s.Recorder)
	must(t, err)
	r := s.Add(name, args...)
	r.Spec.Config = p.Config()
	t.Cleanup(func() { must(t, r.Close(), p.Close()) })
	return r
}

// admin's requests are in no record.
func admin() kubernetes.Interface { return harness.ControlPlane().Client() }

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// errorOf drops the object that a request returns.
func errorOf[T any](_ T, err error) error { return err }

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%.3000s", part, text)
		}
	}
}

// eventually is for changes that announce themselves in no way. Its limit only
// turns a hang into a report.
func eventually(t *testing.T, what string, done func(context.Context) bool) {
	t.Helper()
	if wait.PollUntilContextTimeout(context.Background(), 50*time.Millisecond, 100*time.Second, true,
		func(ctx context.Context) (bool, error) { return done(ctx), nil }) != nil {
		t.Fatalf("gave up waiting until %s", what)
	}
}

func createNamespace(t *testing.T, name string) {
	t.Helper()
	must(t, errorOf(admin().CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})))
}

func allow(verb, group, resource string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{Verbs: []string{verb}, APIGroups: []string{group}, Resources: []string{resource}}
}

// grant gives rules to every ServiceAccount of a namespace.
func grant(t *testing.T, namespace string, rules ...rbacv1.PolicyRule) {
	t.Helper()
	role, err := admin().RbacV1().ClusterRoles().Create(t.Context(),
		&rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{GenerateName: namespace + "-"}, Rules: rules}, metav1.CreateOptions{})
	must(t, err)
	bind(t, namespace, role.Name)
}

// bind gives a ClusterRole to every ServiceAccount of a namespace.
func bind(t *testing.T, namespace, clusterRole string) {
	t.Helper()
	role, err := admin().RbacV1().ClusterRoles().Get(t.Context(), clusterRole, metav1.GetOptions{})
	must(t, err, errorOf(admin().RbacV1().ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{GenerateName: namespace + "-"},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: clusterRole},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.GroupKind, Name: "system:serviceaccounts:" + namespace}},
	}, metav1.CreateOptions{})))
	if len(role.Rules) > 0 {
		awaitAccess(t, namespace, "any", role.Rules[0])
	}
}

// awaitAccess is needed because the authorizer reads from caches.
func awaitAccess(t *testing.T, namespace, account string, rule rbacv1.PolicyRule) {
	t.Helper()
	spec := authorizationv1.SubjectAccessReviewSpec{
		User: "system:serviceaccount:" + namespace + ":" + account, Groups: []string{"system:serviceaccounts:" + namespace},
	}
	if len(rule.NonResourceURLs) > 0 {
		spec.NonResourceAttributes = &authorizationv1.NonResourceAttributes{Verb: rule.Verbs[0], Path: rule.NonResourceURLs[0]}
	} else {
		spec.ResourceAttributes = &authorizationv1.ResourceAttributes{Namespace: namespace, Verb: rule.Verbs[0], Group: rule.APIGroups[0], Resource: rule.Resources[0]}
	}
	eventually(t, "a role is in force", func(ctx context.Context) bool {
		review, err := admin().AuthorizationV1().SubjectAccessReviews().Create(ctx, &authorizationv1.SubjectAccessReview{Spec: spec}, metav1.CreateOptions{})
		return err == nil && review.Status.Allowed
	})
}
