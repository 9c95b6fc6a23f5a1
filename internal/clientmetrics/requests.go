package clientmetrics

import (
	"context"
	"net/url"
	"reflect"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/tools/metrics"
)

// Hook puts the REST client metrics into client-go's hooks, unless another package has
// taken those. They record nothing until [Install] is called. client-go reads its hooks
// without a lock, so call Hook only from an init function.
//
// It does not use [metrics.Register], which works only once: until Install, that stays
// free for the program, whose hooks then replace ours.
func Hook() {
	if !unset(metrics.RequestResult) || !unset(metrics.RequestRetry) || !unset(metrics.RequestLatency) || !unset(metrics.RateLimiterLatency) {
		return
	}
	buckets := []float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60}
	metrics.RequestResult = requestCounter{all.counter("rest_client_requests_total", "HTTP requests to the API server.", "code", "method", "host")}
	metrics.RequestRetry = requestCounter{all.counter("rest_client_request_retries_total", "Requests that client-go retried.", "code", "verb", "host")}
	metrics.RequestLatency = requestLatency{all.histogram("rest_client_request_duration_seconds", "Time taken by a request.", buckets, "verb", "host")}
	metrics.RateLimiterLatency = requestLatency{all.histogram("rest_client_rate_limiter_duration_seconds", "Time that a request waited for the client's rate limiter.", buckets, "verb", "host")}
}

// unset reports whether hook is still client-go's placeholder, whose type is not exported.
func unset[Hook any](hook Hook) bool {
	return reflect.TypeOf(hook).PkgPath() == reflect.TypeFor[Hook]().PkgPath()
}

type requestCounter struct{ vector *prometheus.CounterVec }

func (r requestCounter) Increment(_ context.Context, code, method, host string) {
	if installed.Load() {
		r.vector.WithLabelValues(code, method, host).Inc()
	}
}

func (r requestCounter) IncrementRetry(ctx context.Context, code, method, host string) {
	r.Increment(ctx, code, method, host)
}

type requestLatency struct{ vector *prometheus.HistogramVec }

func (r requestLatency) Observe(_ context.Context, verb string, u url.URL, latency time.Duration) {
	if installed.Load() {
		r.vector.WithLabelValues(verb, u.Host).Observe(latency.Seconds())
	}
}
