package lease

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

type metrics struct {
	leading, canCampaign                    *prometheus.Desc
	renewalDuration                         prometheus.Histogram
	renewalFailures, terms, losses, refused prometheus.Counter
	replacedConnections                     prometheus.Counter
}

func newMetrics(lease string) metrics {
	labels := prometheus.Labels{"name": lease}
	counter := func(name, help string) prometheus.Counter {
		return prometheus.NewCounter(prometheus.CounterOpts{Name: name, Help: help, ConstLabels: labels})
	}
	return metrics{
		leading: prometheus.NewDesc("leader_election_master_status", "1 while this process holds the named Lease, and 0 otherwise.", nil, labels),
		canCampaign: prometheus.NewDesc("stepdown_lease_can_campaign",
			"1 if this process can read and write the named Lease. 0 before it has first read it, if its credentials or rights are gone, or if its requests have failed for a lease duration.", nil, labels),
		renewalDuration: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "stepdown_lease_renewal_duration_seconds", Help: "Time taken by renewals that succeeded.", ConstLabels: labels,
			Buckets: prometheus.ExponentialBuckets(0.001, 2, 15),
		}),
		renewalFailures:     counter("stepdown_lease_renewal_failures_total", "Attempts to renew that failed."),
		terms:               counter("stepdown_lease_terms_total", "Terms that this process has begun."),
		losses:              counter("stepdown_lease_losses_total", "Terms that ended because the lease was lost."),
		refused:             counter("stepdown_refused_writes_total", "Writes that the guard did not send."),
		replacedConnections: counter("stepdown_data_connections_replaced_total", "Connections of guarded clients that were closed because they had stopped delivering."),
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
	m, snapshot := e.metrics, e.snapshot()
	out <- boolGauge(m.leading, snapshot.Leading)
	out <- boolGauge(m.canCampaign, snapshot.canCampaign)
	for _, metric := range []prometheus.Metric{m.renewalDuration, m.renewalFailures, m.terms, m.losses, m.refused, m.replacedConnections} {
		out <- metric
	}
}

func boolGauge(desc *prometheus.Desc, value bool) prometheus.Metric {
	if value {
		return prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, 1)
	}
	return prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, 0)
}
