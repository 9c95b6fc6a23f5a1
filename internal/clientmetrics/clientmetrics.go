// Package clientmetrics exports client-go's work queue and REST client metrics,
// under the names that Kubernetes components use.
//
// client-go accepts one provider of each for the whole process, and ignores any
// later one. If controller-runtime or component-base has already installed its
// own, ours receive no values and export no series, so the two never clash.
package clientmetrics

import (
	"context"
	"net/url"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/tools/metrics"
	"k8s.io/client-go/util/workqueue"
)

// Install offers client-go our providers, and returns the collector for their
// metrics. It may be called more than once.
func Install() prometheus.Collector { return install() }

var install = sync.OnceValue(func() *collector {
	c := &collector{}
	workqueue.SetProvider(newQueueMetrics(c))

	latencyBuckets := []float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60}
	metrics.Register(metrics.RegisterOpts{
		RequestResult:      requestCounter{c.counter("rest_client_requests_total", "HTTP requests to the API server.", "code", "method", "host")},
		RequestRetry:       requestCounter{c.counter("rest_client_request_retries_total", "Requests that client-go retried.", "code", "verb", "host")},
		RequestLatency:     requestLatency{c.histogram("rest_client_request_duration_seconds", "Time taken by a request.", latencyBuckets, "verb", "host")},
		RateLimiterLatency: requestLatency{c.histogram("rest_client_rate_limiter_duration_seconds", "Time that a request waited for the client's rate limiter.", latencyBuckets, "verb", "host")},
	})
	return c
})

type collector struct{ vectors []prometheus.Collector }

// Describe describes nothing, so that a program can still register metrics of its
// own under these names.
func (*collector) Describe(chan<- *prometheus.Desc) {}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	for _, vector := range c.vectors {
		vector.Collect(out)
	}
}

func (c *collector) counter(name, help string, labels ...string) *prometheus.CounterVec {
	vector := prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	c.vectors = append(c.vectors, vector)
	return vector
}

func (c *collector) gauge(name, help string, labels ...string) *prometheus.GaugeVec {
	vector := prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
	c.vectors = append(c.vectors, vector)
	return vector
}

func (c *collector) histogram(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
	vector := prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
	c.vectors = append(c.vectors, vector)
	return vector
}

type requestCounter struct{ vector *prometheus.CounterVec }

func (r requestCounter) Increment(_ context.Context, code, method, host string) {
	r.vector.WithLabelValues(code, method, host).Inc()
}

func (r requestCounter) IncrementRetry(ctx context.Context, code, method, host string) {
	r.Increment(ctx, code, method, host)
}

type requestLatency struct{ vector *prometheus.HistogramVec }

func (r requestLatency) Observe(_ context.Context, verb string, u url.URL, latency time.Duration) {
	r.vector.WithLabelValues(verb, u.Host).Observe(latency.Seconds())
}
