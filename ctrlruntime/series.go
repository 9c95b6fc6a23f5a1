package ctrlruntime

import (
	"errors"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
)

// controllerSeries is global because controller-runtime's registry is.
var controllerSeries = seriesHolders{byName: map[string]int{}}

// seriesHolders deletes controller-runtime's metric series for a controller name when
// the last controller of that name has stopped. Groups may share a name.
type seriesHolders struct {
	mu     sync.Mutex
	byName map[string]int
}

func (h *seriesHolders) hold(controller string) (release func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.byName[controller]++
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.byName[controller]--; h.byName[controller] > 0 {
			return
		}
		delete(h.byName, controller)
		for _, vector := range controllerVectors() {
			vector.DeletePartialMatch(prometheus.Labels{"controller": controller})
		}
	}
}

type metricVector interface{ DeletePartialMatch(prometheus.Labels) int }

// registered returns one of controller-runtime's metrics, or nil. They are unexported. But
// a registry hands out a collector to whoever tries to register its twin, which takes the
// same name, labels and help text. If a later release rewords one, only a metric suffers.
func registered(name, help string, labels ...string) prometheus.Collector {
	twin := prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
	err := metrics.Registry.Register(twin)
	if err == nil { // the metric no longer exists
		metrics.Registry.Unregister(twin)
	}
	taken, _ := errors.AsType[prometheus.AlreadyRegisteredError](err)
	return taken.ExistingCollector
}

// leaderGauge returns the series in which the stock manager's elector says that it leads.
// stepdown's server has its own, but a program may serve controller-runtime's registry by
// itself. Without an election, the result is in no registry.
func leaderGauge(lease string, elects bool) prometheus.Gauge {
	vector, ok := registered("leader_election_master_status", "Gauge of if the reporting system is master of the relevant lease, 0 indicates backup, 1 indicates master. "+
		"'name' is the string used to identify the lease. Please make sure to group by name.", "name").(*prometheus.GaugeVec)
	if !ok || !elects {
		return prometheus.NewGauge(prometheus.GaugeOpts{Name: "unused"})
	}
	return vector.WithLabelValues(lease)
}

// controllerVectors returns controller-runtime's metrics that have a series for each controller.
var controllerVectors = sync.OnceValue(func() (found []metricVector) {
	find := func(name, help string, labels ...string) {
		if vector, ok := registered(name, help, append(labels, "controller")...).(metricVector); ok {
			found = append(found, vector)
		}
	}
	find("controller_runtime_reconcile_total", "Total number of reconciliations per controller", "result")
	find("controller_runtime_reconcile_errors_total", "Total number of reconciliation errors per controller")
	find("controller_runtime_terminal_reconcile_errors_total", "Total number of terminal reconciliation errors per controller")
	find("controller_runtime_reconcile_panics_total", "Total number of reconciliation panics per controller")
	find("controller_runtime_reconcile_timeouts_total", "Total number of reconciliation timeouts per controller")
	find("controller_runtime_reconcile_time_seconds", "Length of time per reconciliation per controller")
	find("controller_runtime_max_concurrent_reconciles", "Maximum number of concurrent reconciles per controller")
	find("controller_runtime_active_workers", "Number of currently used workers per controller")
	find("workqueue_depth", "Current depth of workqueue by workqueue and priority", "name", "priority")
	find("workqueue_adds_total", "Total number of adds handled by workqueue", "name")
	find("workqueue_queue_duration_seconds", "How long in seconds an item stays in workqueue before being requested", "name")
	find("workqueue_work_duration_seconds", "How long in seconds processing an item from workqueue takes.", "name")
	find("workqueue_longest_running_processor_seconds", "How many seconds has the longest running processor for workqueue been running.", "name")
	find("workqueue_unfinished_work_seconds", "How many seconds of work has been done that is in progress and hasn't been observed by work_duration. "+
		"Large values indicate stuck threads. One can deduce the number of stuck threads by observing the rate at which this increases.", "name")
	find("workqueue_retries_total", "Total number of items added to the workqueue with a non-zero delay (rate-limited requeues, explicit RequeueAfter or AddAfter calls)", "name")
	return found
})
