package bypass

import (
	"context"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"

	"go.uber.org/goleak"
	"k8s.io/client-go/tools/metrics"

	"github.com/stepdown/stepdown/internal/apirequest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	write  = "/api/v1/namespaces/a/secrets"
	review = "/apis/authentication.k8s.io/v1/tokenreviews"
)

// These three are the steps of a POST: our wrapper sees each try, client-go calls the first
// hook for each answer, and it calls the second at the end.
func announce(path string) { Expect(httptest.NewRequest(http.MethodPost, path, nil)) }

func answer(code string) {
	metrics.RequestResult.Increment(context.Background(), code, http.MethodPost, "")
}

func end(path string) {
	metrics.RequestLatency.Observe(context.Background(), http.MethodPost, url.URL{Path: path}, 0)
}

func wrapHooks() {
	metrics.RequestResult = struct{ metrics.ResultMetric }{metrics.RequestResult}
	metrics.RequestLatency = struct{ metrics.LatencyMetric }{metrics.RequestLatency}
	Install()
}

func TestOnlyBypassesAreReported(t *testing.T) {
	neverSent := func() { end(write) }
	for name, story := range map[string]struct{ before, guarded func() }{
		"a write": {
			guarded: func() { announce(write); answer("201"); end(write) },
		},
		"wrapped hooks, and a write beside a review": {
			before:  wrapHooks,
			guarded: func() { answer("201"); announce(write); answer("201"); end(write); end(review) },
		},
		"wrapped hooks, and an unsent write after a sent one": {
			before:  wrapHooks,
			guarded: func() { announce(write); answer("201"); end(write); neverSent() },
		},
		"an unsent write after a retry during the setup": {
			before:  func() { answer("503"); answer("201"); end(write) },
			guarded: neverSent,
		},
		"an unsent write after a throttled review": {
			guarded: func() { answer("429"); answer("201"); end(review); neverSent() },
		},
	} {
		t.Run(name, func(t *testing.T) {
			Install()
			if story.before != nil {
				story.before()
			}
			reports := 0
			defer Watch(func(apirequest.Info) { reports++ })()

			if story.guarded(); reports > 0 {
				t.Fatal("a guarded write was reported")
			}
			answer("201")
			if end(write); reports != 1 {
				t.Errorf("a bypass was reported %d times", reports)
			}
		})
	}
}
