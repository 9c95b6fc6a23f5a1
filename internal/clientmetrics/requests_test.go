package clientmetrics

import (
	"context"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/tools/metrics"
)

// reset undoes what a test does to the process.
func reset(t *testing.T) {
	result, retry, latency, limiter := metrics.RequestResult, metrics.RequestRetry, metrics.RequestLatency, metrics.RateLimiterLatency
	t.Cleanup(func() {
		metrics.RequestResult, metrics.RequestRetry, metrics.RequestLatency, metrics.RateLimiterLatency = result, retry, latency, limiter
		all.vectors = nil
		installed.Store(false)
	})
}

func TestHooksRecordOnlyOnceInstalled(t *testing.T) {
	reset(t)
	Hook()
	metrics.RequestResult.Increment(t.Context(), "200", "GET", "before")
	installed.Store(true)
	metrics.RequestResult.Increment(t.Context(), "200", "GET", "after")
	series := make(chan prometheus.Metric, 2)
	all.Collect(series)
	if n := len(series); n != 1 {
		t.Errorf("got %d series, want that of the second request", n)
	}
}

type foreignHook struct{}

func (foreignHook) Increment(context.Context, string, string, string) {}

func TestHooksOfAnotherPackageStay(t *testing.T) {
	reset(t)
	metrics.RequestResult = foreignHook{}
	latency := metrics.RequestLatency
	Hook()
	if metrics.RequestResult != (foreignHook{}) || metrics.RequestLatency != latency {
		t.Errorf("the hooks are now %T and %T", metrics.RequestResult, metrics.RequestLatency)
	}
}
