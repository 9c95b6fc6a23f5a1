package ctrlruntime

import (
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
)

// controllerSeries is global because controller-runtime's registry is.
var controllerSeries seriesHolders

// seriesHolders deletes controller-runtime's metric series for a controller name when
// the last controller of that name has stopped. Groups may share a name.
type seriesHolders struct {
	mu     sync.Mutex
	byName map[string]int
}

func (h *seriesHolders) hold(controller string) (release func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.byName == nil {
		h.byName = map[string]int{}
	}
	h.byName[controller]++
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.byName[controller]--; h.byName[controller] == 0 {
			delete(h.byName, controller)
			deleteSeries(controller)
		}
	}
}

type metricVector interface {
	prometheus.Collector
	DeletePartialMatch(prometheus.Labels) int
}

// deleteSeries leaves the program's own metrics alone.
func deleteSeries(controller string) {
	for _, collector := range registeredCollectors() {
		switch vector := collector.(type) {
		case *prometheus.CounterVec, *prometheus.GaugeVec, *prometheus.HistogramVec:
			if vector := vector.(metricVector); isControllerRuntimes(vector) {
				vector.DeletePartialMatch(prometheus.Labels{"controller": controller})
			}
		}
	}
}

// isControllerRuntimes goes by the metric's name, which only the text of its
// description reveals. A vector has exactly one description.
func isControllerRuntimes(vector metricVector) bool {
	descs := make(chan *prometheus.Desc, 1)
	vector.Describe(descs)
	text := (<-descs).String()
	return strings.Contains(text, `fqName: "controller_runtime_`) || strings.Contains(text, `fqName: "workqueue_`)
}
