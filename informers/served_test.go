package informers_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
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
			{http.StatusNotFound, 12 * time.Second, "<nil>"}, // which covers three requests
			{http.StatusOK, time.Second, "<nil>"},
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
	})
}
