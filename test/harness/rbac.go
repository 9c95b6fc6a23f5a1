package harness

import (
	"context"
	"errors"
	"fmt"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
)

const account = "operator"

func (d *Deployment) grantMirrorJob(ctx context.Context, leaseVerbs []string) error {
	if leaseVerbs == nil {
		leaseVerbs = []string{"get", "watch", "create", "update"}
	}
	rbac, meta := d.ControlPlane.Client().RbacV1(), metav1.ObjectMeta{Name: d.Namespace}
	events := rbacv1.PolicyRule{APIGroups: []string{"", "events.k8s.io"}, Resources: []string{"events"}, Verbs: []string{"create", "patch"}}
	_, roleErr := rbac.Roles(d.Namespace).Create(ctx, &rbacv1.Role{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{
		{APIGroups: []string{"coordination.k8s.io"}, Resources: []string{"leases"}, Verbs: leaseVerbs}, events,
	}}, metav1.CreateOptions{})
	_, bindingErr := rbac.RoleBindings(d.Namespace).Create(ctx, &rbacv1.RoleBinding{
		ObjectMeta: meta, Subjects: d.subjects(), RoleRef: rbacv1.RoleRef{Kind: "Role", Name: meta.Name},
	}, metav1.CreateOptions{})
	if err := errors.Join(roleErr, bindingErr); err != nil {
		return fmt.Errorf("granting permissions: %w", err)
	}
	return errors.Join(
		d.Grant(ctx, schema.GroupResource{Resource: "configmaps"}, "get", "list", "watch", "create", "update", "patch", "delete"),
		d.awaitAccess(ctx, schema.GroupResource{Resource: "events"}, "create"))
}

// Grant gives the replicas these verbs on a resource, in every namespace. It
// returns once the first API server honours them.
func (d *Deployment) Grant(ctx context.Context, resource schema.GroupResource, verbs ...string) error {
	rbac := d.ControlPlane.Client().RbacV1()
	role, err := rbac.ClusterRoles().Create(ctx, &rbacv1.ClusterRole{
		ObjectMeta: metav1.ObjectMeta{GenerateName: d.Namespace + "-"},
		Rules:      []rbacv1.PolicyRule{{APIGroups: []string{resource.Group}, Resources: []string{resource.Resource}, Verbs: verbs}},
	}, metav1.CreateOptions{})
	if err == nil {
		_, err = rbac.ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
			ObjectMeta: metav1.ObjectMeta{Name: role.Name}, Subjects: d.subjects(), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: role.Name},
		}, metav1.CreateOptions{})
	}
	if err != nil {
		return fmt.Errorf("granting %v on %s: %w", verbs, resource, err)
	}
	return d.awaitAccess(ctx, resource, verbs[0])
}

func (d *Deployment) subjects() []rbacv1.Subject {
	return []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: d.Namespace, Name: account}}
}

// awaitAccess waits until a new right is in force. The authorizer reads from
// caches, so that takes a moment.
func (d *Deployment) awaitAccess(ctx context.Context, resource schema.GroupResource, verb string) error {
	review := &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
		User:               "system:serviceaccount:" + d.Namespace + ":" + account,
		ResourceAttributes: &authorizationv1.ResourceAttributes{Namespace: d.Namespace, Verb: verb, Group: resource.Group, Resource: resource.Resource},
	}}
	return wait.PollUntilContextCancel(ctx, 10*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		answer, err := d.ControlPlane.Client().AuthorizationV1().SubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
		return err == nil && answer.Status.Allowed, err
	})
}
