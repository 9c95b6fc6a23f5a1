package harness

import (
	"context"
	"errors"
	"fmt"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
)

const account = "operator"

func (d *Deployment) grant(ctx context.Context, admin kubernetes.Interface, leaseVerbs []string) error {
	if leaseVerbs == nil {
		leaseVerbs = []string{"get", "watch", "create", "update"}
	}
	var (
		rbac     = admin.RbacV1()
		meta     = metav1.ObjectMeta{Name: d.Namespace}
		subjects = []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: d.Namespace, Name: account}}
		create   metav1.CreateOptions
		errs     [4]error
	)
	_, errs[0] = rbac.Roles(d.Namespace).Create(ctx, &rbacv1.Role{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{
		{APIGroups: []string{"coordination.k8s.io"}, Resources: []string{"leases"}, Verbs: leaseVerbs},
		{APIGroups: []string{"", "events.k8s.io"}, Resources: []string{"events"}, Verbs: []string{"create", "patch"}},
	}}, create)
	_, errs[1] = rbac.ClusterRoles().Create(ctx, &rbacv1.ClusterRole{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{
		{APIGroups: []string{""}, Resources: []string{"configmaps"}, Verbs: []string{"get", "list", "watch", "create", "update", "patch", "delete"}},
	}}, create)
	_, errs[2] = rbac.RoleBindings(d.Namespace).Create(ctx, &rbacv1.RoleBinding{
		ObjectMeta: meta, Subjects: subjects, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: meta.Name},
	}, create)
	_, errs[3] = rbac.ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: meta, Subjects: subjects, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: meta.Name},
	}, create)
	if err := errors.Join(errs[:]...); err != nil {
		return fmt.Errorf("granting permissions: %w", err)
	}
	return errors.Join(d.awaitAccess(ctx, admin, "create", "events"), d.awaitAccess(ctx, admin, "list", "configmaps"))
}

// awaitAccess waits until a new right is in force. The authorizer reads from
// caches, so that takes a moment.
func (d *Deployment) awaitAccess(ctx context.Context, admin kubernetes.Interface, verb, resource string) error {
	review := &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
		User:               "system:serviceaccount:" + d.Namespace + ":" + account,
		ResourceAttributes: &authorizationv1.ResourceAttributes{Namespace: d.Namespace, Verb: verb, Resource: resource},
	}}
	return wait.PollUntilContextCancel(ctx, 10*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		answer, err := admin.AuthorizationV1().SubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
		return err == nil && answer.Status.Allowed, err
	})
}
