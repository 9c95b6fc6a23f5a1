// Package clientmetrics exports client-go's work queue and REST client metrics,
// under the names that Kubernetes components use.
//
// client-go has one provider of each for the whole process. If controller-runtime or
// component-base has installed its own, ours receive no values and export no series, so
// the two never clash.
package clientmetrics

import (
	"sync"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/tools/metrics"
	"k8s.io/client-go/util/workqueue"
)

var (
	all       collector
	installed atomic.Bool
)

// Install starts to record, and returns the collector of the metrics. It may be called
// more than once. From then on, client-go ignores any other provider.
func Install() prometheus.Collector { return install() }

var install = sync.OnceValue(func() *collector {
	workqueue.SetProvider(newQueueMetrics(&all))
	metrics.Register(metrics.RegisterOpts{}) // which works only once, and so keeps the hooks as they are
	installed.Store(true)
	return &all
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
