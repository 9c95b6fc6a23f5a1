package clientmetrics

import (
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/util/workqueue"
)

// queueMetrics implements [workqueue.MetricsProvider]. client-go calls it for each
// queue that has a name.
type queueMetrics struct {
	depth, unfinished, longest *prometheus.GaugeVec
	adds, retries              *prometheus.CounterVec
	waiting, working           *prometheus.HistogramVec
}

func newQueueMetrics(c *collector) queueMetrics {
	buckets := prometheus.ExponentialBuckets(1e-8, 10, 12)
	return queueMetrics{
		depth:      c.gauge("workqueue_depth", "Items that are waiting in the queue.", "name"),
		unfinished: c.gauge("workqueue_unfinished_work_seconds", "Total time spent so far on the items in progress.", "name"),
		longest:    c.gauge("workqueue_longest_running_processor_seconds", "Time spent so far on the oldest item in progress.", "name"),
		adds:       c.counter("workqueue_adds_total", "Items added to the queue.", "name"),
		retries:    c.counter("workqueue_retries_total", "Items added to the queue with a delay.", "name"),
		waiting:    c.histogram("workqueue_queue_duration_seconds", "Time that an item waited in the queue.", buckets, "name"),
		working:    c.histogram("workqueue_work_duration_seconds", "Time taken to process an item.", buckets, "name"),
	}
}

// NewDepthMetric starts from zero. A queue that is made afresh for a new term must
// not inherit the depth at which its predecessor was shut down.
func (q queueMetrics) NewDepthMetric(name string) workqueue.GaugeMetric {
	q.depth.DeleteLabelValues(name)
	return q.depth.WithLabelValues(name)
}

func (q queueMetrics) NewAddsMetric(name string) workqueue.CounterMetric {
	return q.adds.WithLabelValues(name)
}

func (q queueMetrics) NewLatencyMetric(name string) workqueue.HistogramMetric {
	return q.waiting.WithLabelValues(name)
}

func (q queueMetrics) NewWorkDurationMetric(name string) workqueue.HistogramMetric {
	return q.working.WithLabelValues(name)
}

func (q queueMetrics) NewUnfinishedWorkSecondsMetric(name string) workqueue.SettableGaugeMetric {
	return q.unfinished.WithLabelValues(name)
}

func (q queueMetrics) NewLongestRunningProcessorSecondsMetric(name string) workqueue.SettableGaugeMetric {
	return q.longest.WithLabelValues(name)
}

func (q queueMetrics) NewRetriesMetric(name string) workqueue.CounterMetric {
	return q.retries.WithLabelValues(name)
}
