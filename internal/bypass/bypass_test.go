package bypass

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"go.uber.org/goleak"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/metrics"

	"github.com/stepdown/stepdown/internal/apirequest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestOnlyTheBypassIsReportedWhenAProgramWrapsTheHooks(t *testing.T) {
	Install()
	metrics.RequestResult = struct{ metrics.ResultMetric }{metrics.RequestResult}
	metrics.RequestLatency = struct{ metrics.LatencyMetric }{metrics.RequestLatency}
	Install()

	var reported []string
	defer Watch(func(write apirequest.Info) { reported = append(reported, write.Kind()) })()
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	cfg := &rest.Config{Host: server.URL}

	if err := corev1.NewForConfigOrDie(Exempt(cfg)).Pods("a").Delete(t.Context(), "b", metav1.DeleteOptions{}); err != nil {
		t.Fatal(err)
	}
	if len(reported) > 0 {
		t.Fatalf("an announced write was reported: %q", reported)
	}
	if err := corev1.NewForConfigOrDie(cfg).Secrets("a").Delete(t.Context(), "b", metav1.DeleteOptions{}); err != nil {
		t.Fatal(err)
	}
	want := describe(http.MethodDelete, *httptest.NewRequest(http.MethodDelete, "/api/v1/namespaces/a/secrets/b", nil).URL).Kind()
	if !slices.Equal(reported, []string{want}) {
		t.Errorf("reported %q, want %q", reported, want)
	}
}
