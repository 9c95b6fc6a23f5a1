package lease

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

type metrics struct {
	leading                                 *prometheus.Desc
	renewalDuration                         prometheus.Histogram
	renewalFailures, terms, losses, refused prometheus.Counter
}

func newMetrics(lease string) metrics {
	labels := prometheus.Labels{"name": lease}
	counter := func(name, help string) prometheus.Counter {
		return prometheus.NewCounter(prometheus.CounterOpts{Name: name, Help: help, ConstLabels: labels})
	}
	return metrics{
		leading: prometheus.NewDesc("leader_election_master_status", "1 while this process holds the named Lease, and 0 otherwise.", nil, labels),
		renewalDuration: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "stepdown_lease_renewal_duration_seconds", Help: "Time taken by renewals that succeeded.", ConstLabels: labels,
			Buckets: prometheus.ExponentialBuckets(0.001, 2, 15),
		}),
		renewalFailures: counter("stepdown_lease_renewal_failures_total", "Attempts to renew that failed."),
		terms:           counter("stepdown_lease_terms_total", "Terms that this process has begun."),
		losses:          counter("stepdown_lease_losses_total", "Terms that ended because the lease was lost."),
		refused:         counter("stepdown_refused_writes_total", "Writes that the guard did not send."),
	}
}

func (m metrics) observeRenewal(took time.Duration, err error) {
	if err != nil {
		m.renewalFailures.Inc()
		return
	}
	m.renewalDuration.Observe(took.Seconds())
}

// Describe makes the Elector a Prometheus collector. Every series has the label
// name, so Electors of different Leases can share a registry.
func (e *Elector) Describe(descs chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(e, descs)
}

// Collect makes the Elector a Prometheus collector.
func (e *Elector) Collect(out chan<- prometheus.Metric) {
	m, leading := e.metrics, 0.0
	if e.Status().Leading {
		leading = 1
	}
	out <- prometheus.MustNewConstMetric(m.leading, prometheus.GaugeValue, leading)
	for _, metric := range []prometheus.Metric{m.renewalDuration, m.renewalFailures, m.terms, m.losses, m.refused} {
		out <- metric
	}
}
