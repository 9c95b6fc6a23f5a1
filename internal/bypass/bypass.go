// Package bypass finds the writes that client-go sends without going through the guard.
//
// A client that was not made from one of our configs never reaches our transport
// wrappers. But client-go calls two hooks in its package metrics for every request of
// every client in the process. So our wrappers announce each request that they see, and a
// request that reaches the hooks unannounced has bypassed them.
//
// The hooks get no value that identifies a request, so announcements are only counted.
// It takes both hooks to judge one. The first is told whether the server answered, but not
// the path. The second is told the path, but is also called for a request that was never
// sent. An announcement that no hook uses up, as after a retry, hides one later bypass.
package bypass

import (
	"context"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/metrics"

	"github.com/stepdown/stepdown/internal/apirequest"
	"github.com/stepdown/stepdown/internal/scope"
)

// ledger is global because client-go's hooks are.
var ledger = struct {
	sync.Mutex
	// announced is counted by method for the first hook, and by kind of request for the second.
	announced counts
	// unexplained counts, by method, the answers that the first hook could not account for.
	unexplained counts
	watchers    map[*func(apirequest.Info)]bool
	// Only these, the newest hooks, count requests. Older ones are still called if a program
	// has wrapped them, and would count each request again.
	result  *resultHook
	latency *latencyHook
}{announced: counts{}, unexplained: counts{}, watchers: map[*func(apirequest.Info)]bool{}}

type counts map[string]int

// take reports whether there was one to take.
func (c counts) take(key string) bool {
	had := c[key] > 0
	if c[key]--; c[key] <= 0 {
		delete(c, key)
	}
	return had
}

// Expect announces a request that one of our wrappers has seen.
func Expect(req *http.Request) {
	if req.Method == http.MethodGet {
		return
	}
	kind := describe(req.Method, *req.URL).Kind()
	ledger.Lock()
	defer ledger.Unlock()
	ledger.announced[req.Method]++
	ledger.announced[kind]++
}

// Exempt returns a copy of cfg whose clients may write without the guard.
func Exempt(cfg *rest.Config) *rest.Config {
	cfg = rest.CopyConfig(cfg)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return exempt{next} })
	return cfg
}

type exempt struct{ next http.RoundTripper }

// WrappedRoundTripper lets client-go reach the transport to close connections.
func (e exempt) WrappedRoundTripper() http.RoundTripper { return e.next }

func (e exempt) RoundTrip(req *http.Request) (*http.Response, error) {
	Expect(req)
	return e.next.RoundTrip(req)
}

// Watch calls report after each write that bypasses the guard, until stop is called. report
// must not block. The hooks must have been installed.
func Watch(report func(apirequest.Info)) (stop func()) {
	ledger.Lock()
	defer ledger.Unlock()
	clear(ledger.unexplained) // which are left over from retries
	ledger.watchers[&report] = true
	return func() {
		ledger.Lock()
		defer ledger.Unlock()
		delete(ledger.watchers, &report)
	}
}

// Install puts our hooks in front of client-go's present ones, unless they are there
// already. client-go reads its hooks without a lock, so call Install from an init function.
// A later call writes them only if the program has replaced them since.
func Install() {
	ledger.Lock()
	defer ledger.Unlock()
	if metrics.RequestResult != ledger.result {
		ledger.result = &resultHook{metrics.RequestResult}
		metrics.RequestResult = ledger.result
	}
	if metrics.RequestLatency != ledger.latency {
		ledger.latency = &latencyHook{metrics.RequestLatency}
		metrics.RequestLatency = ledger.latency
	}
}

type resultHook struct{ next metrics.ResultMetric }

func (h *resultHook) Increment(ctx context.Context, code, method, host string) {
	h.next.Increment(ctx, code, method, host)
	if method == http.MethodGet {
		return
	}
	ledger.Lock()
	defer ledger.Unlock()
	if h != ledger.result || ledger.announced.take(method) {
		return
	}
	// A 429 wrote nothing. client-go retries it, and calls the second hook only once for all tries.
	if code != "<error>" && code != "429" {
		ledger.unexplained[method]++
	}
}

type latencyHook struct{ next metrics.LatencyMetric }

func (h *latencyHook) Observe(ctx context.Context, method string, template url.URL, latency time.Duration) {
	h.next.Observe(ctx, method, template, latency)
	if method == http.MethodGet {
		return
	}
	info := describe(method, template)
	ledger.Lock()
	defer ledger.Unlock()
	if h != ledger.latency || ledger.announced.take(info.Kind()) || !ledger.unexplained.take(method) || info.Effect == apirequest.Harmless {
		return
	}
	if ctx.Value(scope.EffectKey{}) != nil {
		return // lifecycle.Do has admitted it, and the release waits for it
	}
	for report := range ledger.watchers {
		(*report)(info)
	}
}

// describe gives one kind to a URL and to the template that client-go makes of it. A
// template has placeholders for names and for the values in the query.
func describe(method string, u url.URL) apirequest.Info {
	if u.Query().Has("dryRun") {
		u.RawQuery = "dryRun=All"
	}
	// A hook is not told what prefix the server's URL has.
	prefix, _, _ := strings.Cut(u.Path, "/apis/")
	prefix, _, _ = strings.Cut(prefix, "/api/")
	return apirequest.Parse(&http.Request{Method: method, URL: &u}, prefix)
}
