package informers_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/informers"
)

// discoveryOnly forbids the watch of definitions, and answers discovery with a status.
// 204 stands for an API group that has other resources only.
type discoveryOnly struct{ status atomic.Int32 }

func (d *discoveryOnly) RoundTrip(req *http.Request) (*http.Response, error) {
	status, resource := int(d.status.Load()), "widgets"
	if req.URL.Path != "/apis/example.com/v1" {
		status = http.StatusForbidden
	} else if status == http.StatusNoContent {
		status, resource = http.StatusOK, "gadgets"
	}
	body := fmt.Sprintf(`{"kind":"APIResourceList","apiVersion":"v1","resources":[{"name":%q}]}`, resource)
	return &http.Response{StatusCode: status, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(strings.NewReader(body))}, nil
}

func TestWhileServedPollsAndTakesOnlyALastingDenialForARemoval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := &discoveryOnly{}
		server.status.Store(http.StatusServiceUnavailable)
		condition := informers.WhileServed(&rest.Config{Host: "http://127.0.0.1", Transport: server}, schema.GroupVersionResource{Group: "example.com", Version: "v1", Resource: "widgets"})
		var last atomic.Value
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go condition(ctx, func(unmet error) { last.Store(fmt.Sprint(unmet)) }) //nolint:errcheck // it would report nothing

		for _, step := range []struct {
			status int32
			lasts  time.Duration
			want   string
		}{
			{http.StatusServiceUnavailable, 500 * time.Millisecond, "cannot tell"},
			{http.StatusOK, 10 * time.Second, "<nil>"},
			{http.StatusServiceUnavailable, time.Hour, "<nil>"},
			{http.StatusForbidden, time.Minute, "<nil>"},
			{http.StatusNotFound, 13 * time.Second, "not served"},
			{http.StatusOK, 10 * time.Second, "<nil>"},
			{http.StatusNoContent, 13 * time.Second, "not served"},
		} {
			server.status.Store(step.status)
			time.Sleep(step.lasts)
			if got := fmt.Sprint(last.Load()); !strings.Contains(got, step.want) || last.Load() == nil {
				t.Errorf("after %v of %d, the report is %q, want %q", step.lasts, step.status, got, step.want)
			}
		}

		// Denials of just under three seconds come at every phase of the polls.
		server.status.Store(http.StatusOK)
		time.Sleep(10 * time.Second)
		for range 100 {
			server.status.Store(http.StatusNotFound)
			time.Sleep(2900 * time.Millisecond)
			if got := last.Load(); got != "<nil>" {
				t.Fatalf("after a short denial, the report is %q", got)
			}
			server.status.Store(http.StatusOK)
			time.Sleep(1130 * time.Millisecond)
		}
	})
}

// manyGroups serves widgets in the API groups 0 to 99, and knows of a group "stale" whose
// server is down. Its watch of definitions stays silent.
type manyGroups struct {
	aggregated                  bool
	documents, unchanged, watch atomic.Int32
}

func (m *manyGroups) RoundTrip(req *http.Request) (*http.Response, error) {
	resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}, "Etag": {"1"}}}
	body := `{"kind":"APIGroupList"}`
	switch group, err := strconv.Atoi(path.Base(path.Dir(req.URL.Path))); {
	case req.URL.Query().Has("watch"):
		m.watch.Add(1)
		reader, writer := io.Pipe()
		context.AfterFunc(req.Context(), func() { _ = writer.Close() })
		resp.Body = reader
		return resp, nil
	case req.URL.Path == "/apis" && !m.aggregated:
	case req.URL.Path == "/apis" && req.Header.Get("If-None-Match") == "1":
		m.unchanged.Add(1)
		resp.StatusCode = http.StatusNotModified
	case req.URL.Path == "/apis":
		m.documents.Add(1)
		body = `{"kind":"APIGroupDiscoveryList","items":[{"metadata":{"name":"stale"},"versions":[{"version":"v1","freshness":"Stale"}]}`
		for group := range 100 {
			body += fmt.Sprintf(`,{"metadata":{"name":"%d"},"versions":[{"version":"v1","resources":[{"resource":"widgets"}]}]}`, group)
		}
		body += "]}"
	case err != nil:
		resp.StatusCode = http.StatusServiceUnavailable
	case group >= 100:
		resp.StatusCode = http.StatusNotFound
	default:
		m.documents.Add(1)
		body = `{"resources":[{"name":"widgets"}]}`
	}
	resp.Body = io.NopCloser(strings.NewReader(body))
	return resp, nil
}

func TestConditionsShareOneWatchAndOneRequest(t *testing.T) {
	for _, aggregated := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			server := &manyGroups{aggregated: aggregated}
			cfg := &rest.Config{Host: "http://127.0.0.1", Transport: server}
			want := map[string]string{"100": "not served", "stale": "cannot tell"}
			for group := range 100 {
				want[strconv.Itoa(group)] = "<nil>"
			}
			var reports sync.Map
			for group := range want {
				condition := informers.WhileServed(cfg, schema.GroupVersionResource{Group: group, Version: "v1", Resource: "widgets"})
				go condition(t.Context(), func(unmet error) { reports.Store(group, fmt.Sprint(unmet)) }) //nolint:errcheck // it would report nothing
			}
			time.Sleep(time.Second)
			for group, want := range want {
				if got, _ := reports.Load(group); got == nil || !strings.Contains(got.(string), want) {
					t.Errorf("the report for group %s is %q, want %q", group, got, want)
				}
			}

			// The first condition may have asked alone, and the stale one makes them ask more often at first.
			time.Sleep(time.Minute)
			if watches, documents, unchanged := server.watch.Load(), server.documents.Load(), server.unchanged.Load(); watches != 1 || aggregated && (documents > 2 || unchanged > 20) {
				t.Errorf("got %d watches, %d documents and %d unchanged ones", watches, documents, unchanged)
			}
		})
	}
}
