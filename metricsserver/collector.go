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
		prometheus.CollectorFunc(func(out chan<- prometheus.Metric) { collectStatus(status(), out) }),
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

// collectStatus exports the Runner's status. That is read during each scrape, so the values
// are never stale.
func collectStatus(status lifecycle.Status, out chan<- prometheus.Metric) {
	// gauge describes a metric, and returns the function that exports one series of it.
	gauge := func(name, help string, labels ...string) func(float64, ...string) {
		desc := prometheus.NewDesc(name, help, labels, nil)
		return func(value float64, labelValues ...string) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labelValues...)
		}
	}
	oneIf := map[bool]float64{true: 1}

	// Every phase and role has a series. One that is absent whenever it would be 0 is hard
	// to query and to alert on.
	phase := gauge("stepdown_phase", "1 for the phase that the process is in, and 0 for the others.", "phase")
	for _, p := range names.Phases() {
		phase(oneIf[string(p) == status.Phase], string(p))
	}
	goroutines, byRole := gauge("stepdown_goroutines", "Named goroutines that have not been collected.", "role"), map[string]float64{}
	for _, g := range status.Goroutines {
		byRole[g.Role]++
	}
	for _, role := range names.Roles() {
		goroutines(byRole[string(role)], string(role))
	}

	steps := gauge("stepdown_shutdown_step_seconds", "Time taken by each finished step of the shutdown.", "step")
	for step, took := range status.Steps {
		steps(took.Seconds(), step)
	}
	groups := gauge("stepdown_group_state", "Always 1, once for each group. The labels say what state it is in.", "group", "state", "waiting_for")
	for _, g := range status.Groups {
		groups(1, g.Name, g.State, g.WaitingFor)
	}

	gauge("stepdown_stuck_work_items", "Work items that have been running for too long.")(float64(len(status.StuckWork)))
	gauge("stepdown_log_blocked", "1 while a log line cannot be written.")(oneIf[status.LogBlocked])
	problems, informers := gauge("stepdown_cache_problems", "Informers that cannot keep a resource up to date.", "resource", "reason"), map[[2]string]float64{}
	for _, problem := range status.CacheProblems {
		informers[[2]string{oneLine(problem.Resource), oneLine(problem.Reason)}]++
	}
	for labels, count := range informers {
		problems(count, labels[:]...)
	}
}
