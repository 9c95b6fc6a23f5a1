package metricsserver

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stepdown/stepdown/internal/handover"
)

// handoverBuckets reach from a graceful handover to an expiry at the longest profile.
var handoverBuckets = []float64{0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 60, 150, 300}

// handovers exports the handovers to this process. It exports nothing until it is given
// a history to follow, which a process without an election never does.
type handovers struct {
	history atomic.Pointer[handover.History]

	total   *prometheus.CounterVec
	gap     *prometheus.HistogramVec
	catchUp prometheus.Histogram
	last    *prometheus.Desc
}

func newHandovers() *handovers {
	h := &handovers{
		total: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "stepdown_handovers_total", Help: "Terms in which this process caught up and could write, by the reason why it could take the Lease.",
		}, []string{"cause"}),
		gap: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "stepdown_handover_gap_seconds", Buckets: handoverBuckets,
			Help: "Time from when this process saw the release, the last renewal or the clearing of the Lease until it could write. Gaps whose start it did not see are left out.",
		}, []string{"cause"}),
		catchUp: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "stepdown_handover_catch_up_seconds", Buckets: handoverBuckets,
			Help: "Time from winning the Lease until the caches had caught up and this process could write.",
		}),
		last: prometheus.NewDesc("stepdown_last_handover_info", "Always 1. The labels describe the latest handover to this process.", []string{"cause", "previous_holder"}, nil),
	}
	// Most processes see one handover at most. rate() would miss it if its series did
	// not start at 0.
	for _, cause := range handover.Causes() {
		h.total.WithLabelValues(string(cause))
		if cause != handover.FirstElection {
			h.gap.WithLabelValues(string(cause))
		}
	}
	return h
}

// follow does nothing if history is nil, or if it already follows one.
func (h *handovers) follow(history *handover.History) {
	if history != nil && h.history.CompareAndSwap(nil, history) {
		history.Observe(h.observe)
	}
}

// recent returns the latest terms, newest first.
func (h *handovers) recent() []handover.Term { return h.history.Load().Recent() }

func (h *handovers) observe(t handover.Term) {
	h.total.WithLabelValues(string(t.Cause)).Inc()
	catchUp, _ := t.CatchUp()
	h.catchUp.Observe(catchUp.Seconds())
	// A lower bound would make a restart look like the quickest of handovers.
	if gap, ok := t.Gap(); ok && t.GapFrom != handover.FirstRead {
		h.gap.WithLabelValues(string(t.Cause)).Observe(gap.Seconds())
	}
}

func (h *handovers) Describe(descs chan<- *prometheus.Desc) {
	h.total.Describe(descs)
	h.gap.Describe(descs)
	h.catchUp.Describe(descs)
	descs <- h.last
}

func (h *handovers) Collect(metrics chan<- prometheus.Metric) {
	if h.history.Load() == nil {
		return
	}
	h.total.Collect(metrics)
	h.gap.Collect(metrics)
	h.catchUp.Collect(metrics)
	for _, t := range h.recent() {
		if !t.Opened.IsZero() {
			metrics <- prometheus.MustNewConstMetric(h.last, prometheus.GaugeValue, 1, string(t.Cause), oneLine(t.Holder))
			return
		}
	}
}
