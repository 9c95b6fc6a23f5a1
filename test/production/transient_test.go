package production

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

// failUpdates makes the API server itself answer the next updates of a copy with
// these failures, through an admission webhook.
func failUpdates(t *testing.T, s *harness.Scenario, failures ...metav1.Status) {
	var consulted atomic.Bool
	var updates atomic.Int32
	webhook := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if json.NewDecoder(r.Body).Decode(&review) != nil {
			return
		}
		consulted.Store(true)
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}
		if review.Request.Operation == admissionv1.Update {
			if i := int(updates.Add(1)) - 1; i < len(failures) {
				review.Response.Allowed, review.Response.Result = false, &failures[i]
			}
		}
		_ = json.NewEncoder(w).Encode(review)
	}))
	t.Cleanup(webhook.Close)

	must(t, errorOf(admin().AdmissionregistrationV1().ValidatingWebhookConfigurations().Create(s.Context(), &registrationv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: s.Target},
		Webhooks: []registrationv1.ValidatingWebhook{{
			Name: "failures.example.com",
			ClientConfig: registrationv1.WebhookClientConfig{
				URL: &webhook.URL, CABundle: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: webhook.Certificate().Raw}),
			},
			Rules: []registrationv1.RuleWithOperations{{
				Operations: []registrationv1.OperationType{registrationv1.Create, registrationv1.Update},
				Rule:       registrationv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"configmaps"}},
			}},
			NamespaceSelector:       metav1.SetAsLabelSelector(map[string]string{corev1.LabelMetadataName: s.Target}),
			SideEffects:             new(registrationv1.SideEffectClassNone),
			AdmissionReviewVersions: []string{"v1"},
		}},
	}, metav1.CreateOptions{})))
	eventually(t, "the webhook is in force", func(ctx context.Context) bool {
		trial := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "trial"}}
		_, _ = admin().CoreV1().ConfigMaps(s.Target).Create(ctx, trial, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return consulted.Load()
	})
}

func TestTheServersOwnTroubleIsRetriedWithoutDegrading(t *testing.T) {
	s := parallel(t, lasting...)
	a := watchStatus(t, s)
	failures := []metav1.Status{
		{Code: http.StatusInternalServerError, Message: "rpc error: code = Unavailable desc = transport is closing"},
		{Code: http.StatusInternalServerError, Message: "etcdserver: leader changed"},
		{Code: http.StatusInternalServerError, Reason: metav1.StatusReasonServerTimeout},
		{Code: http.StatusServiceUnavailable, Reason: metav1.StatusReasonServiceUnavailable},
		{Code: http.StatusGatewayTimeout, Reason: metav1.StatusReasonTimeout},
	}
	failUpdates(t, s, failures...)
	a.Works()
	s.Settle()
	if failed := s.Recorder.Requests(s.Copy, func(r proxy.Request) bool { return r.Status >= 500 }); len(failed) != len(failures) {
		t.Errorf("%d writes failed, want %d", len(failed), len(failures))
	}
	s.Never("it degraded", anyDegraded)
}

func TestAnyOtherServerErrorDegradesAtOnce(t *testing.T) {
	s := parallel(t, lasting...)
	a := watchStatus(t, s)
	failUpdates(t, s, metav1.Status{Code: http.StatusInternalServerError, Message: "index out of range"})
	// The next attempt is held, or it could clear the failure before it is reported.
	a.Proxy.Inject(proxy.Delay(0).Once(), s.Copy)
	lift := a.Proxy.Inject(proxy.Delay(proxy.UntilLifted), s.Copy)
	s.Edit(harness.Source)
	report := a.Awaits(ever, degraded, proxy.Succeeded)
	contains(t, report.Sent.ConfigMap.Data["conditions"], "index out of range")
	lift()
	a.Awaits(report.Arrived, healthy, proxy.Succeeded)
	s.Settle()
}
