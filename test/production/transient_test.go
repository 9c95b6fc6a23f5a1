package production

import (
	"context"
	"net/http"
	"sync/atomic"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

// failUpdates makes the API server itself answer the next updates of a copy with
// these failures, through an admission webhook.
func failUpdates(s *harness.Scenario, failures ...metav1.Status) {
	var updates atomic.Int32
	s.AdmitCopies(func(_ context.Context, op admissionv1.Operation, _ *corev1.ConfigMap) *metav1.Status {
		if op == admissionv1.Update {
			if i := int(updates.Add(1)) - 1; i < len(failures) {
				return &failures[i]
			}
		}
		return nil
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
	failUpdates(s, failures...)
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
	failUpdates(s, metav1.Status{Code: http.StatusInternalServerError, Message: "index out of range"})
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
