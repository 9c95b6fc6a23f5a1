package metricsserver

import (
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/lifecycle"
)

func newRegistry(status func() lifecycle.Status, version string) *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		newBuildInfo(version),
		newRunnerCollector(status),
	)
	return registry
}

func newBuildInfo(version string) prometheus.Collector {
	labels := prometheus.Labels{"version": strings.ToValidUTF8(version, "?"), "revision": "", "goversion": runtime.Version()}
	if build, ok := debug.ReadBuildInfo(); ok {
		if version == "" {
			labels["version"] = build.Main.Version
		}
		for _, setting := range build.Settings {
			if setting.Key == "vcs.revision" {
				labels["revision"] = setting.Value
			}
		}
	}
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name:        "stepdown_build_info",
		Help:        "Always 1. The labels say what is running.",
		ConstLabels: labels,
	}, func() float64 { return 1 })
}

// runnerCollector exports the Runner's status. It reads the status during each
// scrape, so the values are never stale.
type runnerCollector struct {
	status                               func() lifecycle.Status
	phase, goroutines, steps, groups     *prometheus.Desc
	stuckWork, cacheProblems, logBlocked *prometheus.Desc
}

func newRunnerCollector(status func() lifecycle.Status) runnerCollector {
	return runnerCollector{
		status:     status,
		phase:      prometheus.NewDesc("stepdown_phase", "1 for the phase that the process is in, and 0 for the others.", []string{"phase"}, nil),
		goroutines: prometheus.NewDesc("stepdown_goroutines", "Named goroutines that have not been collected.", []string{"role"}, nil),
		steps:      prometheus.NewDesc("stepdown_shutdown_step_seconds", "Time taken by each finished step of the shutdown.", []string{"step"}, nil),
		groups:     prometheus.NewDesc("stepdown_group_state", "Always 1, once for each group. The labels say what state it is in.", []string{"group", "state", "waiting_for"}, nil),

		stuckWork:     prometheus.NewDesc("stepdown_stuck_work_items", "Work items that have been running for too long.", nil, nil),
		cacheProblems: prometheus.NewDesc("stepdown_cache_problems", "Informers that cannot keep a resource up to date.", []string{"resource", "reason"}, nil),
		logBlocked:    prometheus.NewDesc("stepdown_log_blocked", "1 while a log line cannot be written.", nil, nil),
	}
}

func (c runnerCollector) Describe(descs chan<- *prometheus.Desc) {
	descs <- c.phase
	descs <- c.goroutines
	descs <- c.steps
	descs <- c.groups
	descs <- c.stuckWork
	descs <- c.cacheProblems
	descs <- c.logBlocked
}

func (c runnerCollector) Collect(metrics chan<- prometheus.Metric) {
	status := c.status()

	phases := zeros(names.Phases())
	phases[status.Phase] = 1
	roles := zeros(names.Roles())
	for _, g := range status.Goroutines {
		roles[g.Role]++
	}
	steps := map[string]float64{}
	for step, took := range status.Steps {
		steps[step] = took.Seconds()
	}

	for desc, values := range map[*prometheus.Desc]map[string]float64{c.phase: phases, c.goroutines: roles, c.steps: steps} {
		for label, value := range values {
			metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, label)
		}
	}
	for _, g := range status.Groups {
		metrics <- prometheus.MustNewConstMetric(c.groups, prometheus.GaugeValue, 1, g.Name, g.State, g.WaitingFor)
	}
	c.collectProblems(status, metrics)
}

func (c runnerCollector) collectProblems(status lifecycle.Status, metrics chan<- prometheus.Metric) {
	metrics <- prometheus.MustNewConstMetric(c.stuckWork, prometheus.GaugeValue, float64(len(status.StuckWork)))

	var blocked float64
	if status.LogBlocked {
		blocked = 1
	}
	metrics <- prometheus.MustNewConstMetric(c.logBlocked, prometheus.GaugeValue, blocked)

	informers := map[[2]string]float64{}
	for _, problem := range status.CacheProblems {
		informers[[2]string{oneLine(problem.Resource), oneLine(problem.Reason)}]++
	}
	for labels, count := range informers {
		metrics <- prometheus.MustNewConstMetric(c.cacheProblems, prometheus.GaugeValue, count, labels[:]...)
	}
}

// zeros gives every label the value 0. A series that is absent whenever it would
// be 0 is hard to query and to alert on.
func zeros[Label ~string](labels []Label) map[string]float64 {
	values := map[string]float64{}
	for _, label := range labels {
		values[string(label)] = 0
	}
	return values
}
