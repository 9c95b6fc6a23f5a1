package library

import (
	"context"
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

// grant returns once the replicas' account has the right in every namespace.
func grant(s *harness.Scenario, rule rbacv1.PolicyRule) {
	rbac, meta := harness.ControlPlane().Client().RbacV1(), metav1.ObjectMeta{Name: s.Namespace + "-more"}
	s.Must(second(rbac.ClusterRoles().Create(s.Context(), &rbacv1.ClusterRole{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{rule}}, create)))
	s.Must(second(rbac.ClusterRoleBindings().Create(s.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: meta.Name},
		Subjects: []rbacv1.Subject{{Kind: rbacv1.GroupKind, Name: "system:serviceaccounts:" + s.Namespace}},
	}, create)))
	s.Eventually(func(ctx context.Context) error {
		review, err := kubernetes.NewForConfigOrDie(s.Account).AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{
			Spec: authorizationv1.SelfSubjectAccessReviewSpec{
				ResourceAttributes: &authorizationv1.ResourceAttributes{Group: rule.APIGroups[0], Resource: rule.Resources[0], Verb: rule.Verbs[0]},
			},
		}, create)
		if err == nil && !review.Status.Allowed {
			return errors.New("the right has not arrived")
		}
		return err
	})
}

func widgetScenario(t *testing.T) (*harness.Scenario, *service) {
	t.Parallel()
	s := harness.New(t, kubebuilt)
	grant(s, rbacv1.PolicyRule{APIGroups: []string{s.Widgets().Group}, Resources: []string{"widgets"}, Verbs: []string{"*"}})
	return s, newService(t, s)
}

func painted(s *harness.Scenario, name string) []proxy.Match {
	return []proxy.Match{proxy.Object(s.Namespace, name), proxy.Verb("update"), proxy.Succeeded}
}

func TestNoAdmissionIsRefusedDuringAStepDown(t *testing.T) {
	s, svc := widgetScenario(t)
	s.Define(harness.WidgetDefinition(s.Widgets().Group, "v1"))
	a, routeToA := svc.start("a")
	a.Logs("Lease acquired")
	b, routeToB := svc.start("b")
	routeToA()

	s.Must(second(harness.ControlPlane().Client().AdmissionregistrationV1().ValidatingWebhookConfigurations().Create(s.Context(), &admissionv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: s.Namespace},
		Webhooks: []admissionv1.ValidatingWebhook{{
			Name: "widgets.example.com", AdmissionReviewVersions: []string{"v1"}, SideEffects: new(admissionv1.SideEffectClassNone),
			FailurePolicy: new(admissionv1.Fail), TimeoutSeconds: new(int32(30)),
			ClientConfig: admissionv1.WebhookClientConfig{URL: new(svc.url + "/validate"), CABundle: svc.caBundle},
			Rules: []admissionv1.RuleWithOperations{{
				Operations: []admissionv1.OperationType{admissionv1.OperationAll},
				Rule:       admissionv1.Rule{APIGroups: []string{s.Widgets().Group}, APIVersions: []string{"*"}, Resources: []string{"widgets"}},
			}},
		}},
	}, create)))
	objects, dryRun := s.Dynamic().Resource(s.Widgets()).Namespace(s.Namespace), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
	judged := func(ctx context.Context) error {
		return says(second(objects.Create(ctx, s.Widget("ugly"), dryRun)), "judged by its name")
	}
	s.Eventually(judged)

	// Requests go on throughout, and each must get the webhook's own verdict.
	ctx, stop := context.WithCancel(s.Context())
	failure := make(chan error, 1)
	go func() {
		var err error
		for err == nil && ctx.Err() == nil {
			err = judged(context.WithoutCancel(ctx))
		}
		failure <- err
	}()
	defer func() { stop(); s.Must(<-failure) }()

	// The leader's last write is still to be admitted, by its own webhook.
	letThrough := a.Proxy.Inject(proxy.Delay(proxy.UntilLifted), proxy.Resource("widgets"), proxy.Write)
	s.Must(second(objects.Create(s.Context(), s.Widget("last"), create)))
	a.Awaits(ever, proxy.Faulted)
	letGo := a.Proxy.Inject(proxy.Delay(proxy.UntilLifted), proxy.Release)
	a.Send(syscall.SIGTERM)
	a.Logs("Goroutine collected", "name", "widget")
	letThrough()
	a.Awaits(ever, painted(s, "last")...)
	a.Awaits(ever, proxy.Release)
	s.Must(judged(s.Context()))

	routeToB()
	letGo()
	a.Exits(0)
	s.Must(second(objects.Create(s.Context(), s.Widget("first"), create)))
	b.Awaits(ever, painted(s, "first")...)
	b.Awaits(ever, proxy.Succeeded, func(r proxy.Request) bool { return strings.HasPrefix(r.URI, "/apis/events.k8s.io/") })
}

func TestManagerNamesAMissingDefinitionAndCanBeStopped(t *testing.T) {
	s, svc := widgetScenario(t)
	a, _ := svc.start("a")
	a.Says("Cannot watch a kind", "Widget."+s.Widgets().Group)
	a.Send(syscall.SIGTERM)
	a.Exits(0)
	s.Never("it wrote with no cache", a.Sent, proxy.Resource("widgets"), proxy.Write)
}

func TestBothRegistriesAreServedWithNoSeriesTwice(t *testing.T) {
	t.Parallel()
	s := harness.New(t, harness.ControllerRuntime, lasting...)
	_, page, err := s.Leader("a").Get(s.Context(), replica.Metrics, "/metrics")
	s.Must(err)
	var series []string
	for line := range strings.Lines(page) {
		if !strings.HasPrefix(line, "#") {
			series = append(series, line[:strings.LastIndexByte(line, ' ')])
		}
	}
	for _, want := range []string{"controller_runtime_reconcile_total", "workqueue_depth", "stepdown_phase", "leader_election_master_status", "go_goroutines"} {
		if !slices.ContainsFunc(series, func(name string) bool { return strings.HasPrefix(name, want) }) {
			t.Errorf("%s is not served", want)
		}
	}
	if slices.Sort(series); len(slices.Compact(slices.Clone(series))) != len(series) {
		t.Errorf("a series is served twice:\n%s", page)
	}
	s.Settle()
}

func TestRollFromTheStockManagerAndBack(t *testing.T) {
	t.Parallel()
	s := harness.New(t, harness.StockManager, lasting...)
	old := s.Leader("stock")
	for _, next := range []harness.Program{harness.ControllerRuntime, harness.StockManager} {
		s.Program = next
		successor := s.Start(next.Name())
		successor.Awaits(ever, proxy.Lease, proxy.Answered)
		old.Works()
		old.Send(syscall.SIGTERM)
		old.Exits(0)
		successor.Works()
		old = successor
	}
}
