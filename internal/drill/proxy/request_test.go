package proxy

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

func TestTheRecordHasTheMetadataOfAnyKind(t *testing.T) {
	object := &appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Name: "web", ResourceVersion: "7"}, Spec: appsv1.DeploymentSpec{Paused: true}}
	for _, mediaType := range []string{runtime.ContentTypeJSON, runtime.ContentTypeProtobuf} {
		info, _ := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), mediaType)
		body := must(runtime.Encode(scheme.Codecs.EncoderForVersion(info.Serializer, appsv1.SchemeGroupVersion), object))
		r := parse("a", httptest.NewRequest(http.MethodPost, "/apis/apps/v1/namespaces/home/deployments", bytes.NewReader(body)), body)
		if r.Group != "apps" || r.Name != "web" || r.Sent.ResourceVersion != "7" || r.Harmless {
			t.Errorf("%s: got %+v", mediaType, r)
		}
	}
}

func TestHarmlessWrites(t *testing.T) {
	for _, tc := range []struct {
		method, uri, body string
		want              bool
	}{
		{http.MethodPost, "/apis/events.k8s.io/v1/namespaces/home/events", "{}", true},
		{http.MethodPost, "/apis/example.com/v1/namespaces/home/events", "{}", false},
		{http.MethodPost, "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", "{}", true},
		{http.MethodDelete, "/api/v1/namespaces/home/pods/p", `{"dryRun":["All"]}`, true},
		{http.MethodDelete, "/api/v1/namespaces/home/pods/p?dryRun=All", "", true},
		{http.MethodDelete, "/api/v1/namespaces/home/pods/p", "{}", false},
		{http.MethodDelete, "/api/v1/namespaces/home/pods/p?dryRun=All", "{}", false},
		{http.MethodDelete, "/api/v1/namespaces/home/events/e", "", false},
		{http.MethodPost, "/api/v1/namespaces/home/pods/p/proxy/reset?dryRun=All", "{}", false},
		{http.MethodPost, "/api/v1/namespaces/home/serviceaccounts/s/token", "{}", true},
		{http.MethodPost, "/apis/example.com/v1/namespaces/home/codereviews", "{}", false},
		{http.MethodPatch, "/apis/example.com/v1/widgets/w/status?dryRun=All&timeout=9s", "{}", true},
		{http.MethodPatch, "/apis/example.com/v1/widgets/w/status?timeout=9s", "{}", false},
	} {
		if r := parse("a", httptest.NewRequest(tc.method, tc.uri, bytes.NewBufferString(tc.body)), []byte(tc.body)); r.Harmless != tc.want {
			t.Errorf("%+v: got %t", tc, r.Harmless)
		}
	}
}

func TestAProxyThatSignsInKeepsTheCredentialsToItself(t *testing.T) {
	plain, _ := startWith(t, func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Authorization") != "Bearer real" {
			w.WriteHeader(http.StatusForbidden)
		}
	})
	upstream := rest.CopyConfig(plain.upstream)
	upstream.BearerToken = "real"
	p := must(StartSignedIn("a", upstream, &Recorder{}))
	defer p.Close()

	for token, want := range map[string]int{p.Config().BearerToken: http.StatusOK, "": http.StatusUnauthorized, "wrong": http.StatusUnauthorized} {
		cfg := p.Config()
		cfg.BearerToken = token
		resp, err := must(rest.HTTPClientFor(cfg)).Get(cfg.Host + leasePath)
		if err != nil {
			t.Fatal(err)
		}
		_ = resp.Body.Close()
		if resp.StatusCode != want || token == "real" {
			t.Errorf("the token %q got %d, want %d", token, resp.StatusCode, want)
		}
	}
}
