package metricsserver

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"
)

// authority is an API server that knows the tokens "token-of-NAME", and lets
// prometheus get /metrics.
type authority struct {
	requests int
	failing  string // a resource
	silent   bool
}

func (a *authority) RoundTrip(req *http.Request) (*http.Response, error) {
	a.requests++
	if a.silent {
		<-req.Context().Done()
		return nil, req.Context().Err()
	}
	body, _ := io.ReadAll(req.Body)
	object, _, err := scheme.Codecs.UniversalDeserializer().Decode(body, nil, nil)
	if err != nil || strings.HasSuffix(req.URL.Path, "/"+a.failing) {
		return nil, fmt.Errorf("cannot answer %s", req.URL.Path)
	}
	switch review := object.(type) {
	case *authenticationv1.TokenReview:
		name, known := strings.CutPrefix(review.Spec.Token, "token-of-")
		review.Status = authenticationv1.TokenReviewStatus{Authenticated: known, User: authenticationv1.UserInfo{
			Username: name, UID: "uid", Groups: []string{"group"}, Extra: map[string]authenticationv1.ExtraValue{"scopes": {"scope"}},
		}}
	case *authorizationv1.SubjectAccessReview:
		s := review.Spec
		review.Status.Allowed = s.User == "prometheus" && s.UID == "uid" && slices.Contains(s.Groups, "group") && len(s.Extra["scopes"]) == 1 &&
			*s.NonResourceAttributes == authorizationv1.NonResourceAttributes{Verb: "get", Path: "/metrics"}
	}
	w := httptest.NewRecorder()
	w.Header().Set("Content-Type", "application/json")
	err = json.NewEncoder(w).Encode(object)
	return w.Result(), err
}

// reviewed returns a function that checks the answer to a request, and how many
// reviews it took.
func reviewed(t *testing.T, a *authority) (expect func(request, authorization string, code, reviews int)) {
	filter, err := NewReviewFilter(&rest.Config{Host: "http://localhost", Transport: a})
	must(t, err)
	handler := filter(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "the page") }))
	return func(request, authorization string, code, reviews int) {
		t.Helper()
		logger := ktesting.NewLogger(ktesting.NopTL{}, ktesting.NewConfig(ktesting.Verbosity(10), ktesting.BufferLogs(true)))
		method, path, _ := strings.Cut(request, " ")
		w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(klog.NewContext(t.Context(), logger), method, path, nil)
		r.Header.Set("Authorization", authorization)
		a.requests = 0
		handler.ServeHTTP(w, r)
		if w.Code != code || a.requests != reviews || strings.Contains(w.Body.String(), "the page") != (code == 200) {
			t.Errorf("%s with %q: got %d %q after %d reviews, want %d after %d", request, authorization, w.Code, w.Body, a.requests, code, reviews)
		}
		if log := logger.GetSink().(ktesting.Underlier).GetBuffer().String(); strings.Contains(log, "token-of-") {
			t.Errorf("the token is in the log:\n%s", log)
		}
	}
}

const prometheusToken = "Bearer token-of-prometheus"

func TestReviewsDecideAndAreRemembered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		expect := reviewed(t, &authority{})
		expect("GET /metrics", "", 401, 0)
		expect("GET /metrics", "Basic token-of-prometheus", 401, 0)
		expect("GET /metrics", "Bearer unknown", 401, 1)
		expect("GET /metrics", "Bearer token-of-guest", 403, 2)
		expect("GET /metrics", prometheusToken, 200, 2)
		expect("POST /metrics", prometheusToken, 403, 2)
		expect("GET /debug/lifecycle", prometheusToken, 403, 2)

		time.Sleep(9 * time.Second)
		expect("GET /metrics", "Bearer unknown", 401, 0)
		expect("GET /metrics", "bearer token-of-guest", 403, 0)
		time.Sleep(2 * time.Second)
		expect("GET /metrics", "Bearer token-of-guest", 403, 2)
		expect("GET /metrics", prometheusToken, 200, 0)
		time.Sleep(50 * time.Second)
		expect("GET /metrics", prometheusToken, 200, 2)
	})
}

func TestAFailedReviewIsRefusedAndForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := &authority{silent: true}
		expect := reviewed(t, a)
		expect("GET /metrics", prometheusToken, 503, 1)
		*a = authority{failing: "tokenreviews"}
		expect("GET /metrics", prometheusToken, 503, 1)
		*a = authority{failing: "subjectaccessreviews"}
		expect("GET /metrics", prometheusToken, 503, 2)
		*a = authority{}
		expect("GET /metrics", prometheusToken, 200, 2)
	})
}
