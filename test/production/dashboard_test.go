package production

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

var (
	selectorPattern    = regexp.MustCompile(`\w+\{[^}]*\}`)
	legendLabelPattern = regexp.MustCompile(`\{\{(\w+)\}\}`)
	labelValuesPattern = regexp.MustCompile(`^label_values\((.+), (\w+)\)$`)
	samplePattern      = regexp.MustCompile(`(?m)^(\w+)(?:\{(.*)\})? \S+$`)
	// These series only grow. A process's start time does so at each restart.
	growingPattern = regexp.MustCompile(`_(total|bucket|sum|count|start_time_seconds)$`)

	variables = strings.NewReplacer("$namespace", "ns", "$job", "operator", "$__rate_interval", "4m")
)

// dashboardQueries returns PromQL expressions that must all have a result. They are
// each query of the dashboard, each selector in it, and a test for each label that
// its legend or its variable shows.
func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels []struct {
			Type, Title string
			Targets     []struct{ Expr, LegendFormat string }
		}
		Templating struct {
			List []struct{ Type, Query string }
		}
	}
	configMap := find[corev1.ConfigMap](t, render(t, deployDir+"/full"), "ConfigMap", operatorName+"-dashboard")
	must(t, json.Unmarshal([]byte(configMap.Data["dashboard.json"]), &dashboard))

	// This drops the results that lack the label, since vector(1) lacks it too.
	withLabel := func(query, label string) string {
		return fmt.Sprintf(`(%s) unless on (%s) vector(1)`, query, label)
	}
	for _, panel := range dashboard.Panels {
		if panel.Type != "row" && len(panel.Targets) == 0 {
			t.Errorf("the panel %q has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			queries = append(append(queries, target.Expr), selectorPattern.FindAllString(target.Expr, -1)...)
			for _, label := range legendLabelPattern.FindAllStringSubmatch(target.LegendFormat, -1) {
				queries = append(queries, withLabel(target.Expr, label[1]))
			}
		}
	}
	for _, variable := range dashboard.Templating.List {
		if parts := labelValuesPattern.FindStringSubmatch(variable.Query); parts != nil {
			queries = append(queries, withLabel(parts[1], parts[2]))
		} else if variable.Type == "query" {
			t.Errorf("cannot check the variable query %q", variable.Query)
		}
	}
	if len(queries) == 0 {
		t.Fatal("the dashboard has no queries")
	}
	return queries
}

// A promtoolSeries is a series in a file for `promtool test rules`.
type promtoolSeries struct {
	Series string `json:"series"`
	Values string `json:"values"`
}

// scrape returns the series that Prometheus would store for a replica. The names
// and labels are real. The values are made up so that no query filters a series
// out: gauges stay at 1, and counters grow.
func scrape(t *testing.T, r *harness.Actor) (series []promtoolSeries) {
	for _, sample := range samplePattern.FindAllStringSubmatch(page(t, r, "/metrics")+"up 1\n", -1) {
		name, labels, values := sample[1], sample[2], "1+0x10"
		if growingPattern.MatchString(name) {
			values = "1+1x10"
		}
		series = append(series, promtoolSeries{fmt.Sprintf(`%s{namespace="ns",job="operator",pod=%q,%s}`, name, r.Name, labels), values})
	}
	return series
}

// Prometheus's own engine runs each query on the series of two real replicas: one
// that has taken over, and one with a broken cache.
func TestEveryDashboardQueryFindsRealSeries(t *testing.T) {
	s := parallel(t, lasting...)
	a, b, broken := s.Leader("a"), s.Standby("b"), s.Add("broken")
	broken.Proxy.Inject(proxy.Fail(http.StatusForbidden, "configmaps is forbidden"), proxy.Resource("configmaps"))
	broken.Start()
	a.Send(syscall.SIGTERM)
	b.Works()
	s.Eventually(func(ctx context.Context) error { return errorOf(b.Metric(ctx, "stepdown_last_handover_info")) })
	s.Eventually(func(ctx context.Context) error { return errorOf(broken.Metric(ctx, "stepdown_cache_problems")) })

	var checks []string
	for _, query := range dashboardQueries(t) {
		checks = append(checks, fmt.Sprintf(`{"expr": %q, "eval_time": "10m", "exp_samples": [{"labels": "{}", "value": 1}]}`,
			"group("+variables.Replace(query)+")"))
	}
	evaluate(t, append(scrape(t, b), scrape(t, broken)...), checks)
}

func TestTheDashboardShowsAHandoverBeforeTheFirstScrape(t *testing.T) {
	t.Parallel()
	var series []promtoolSeries
	for pod, values := range map[string]struct{ counter, start string }{
		"old":       {"1x10", "1x10"},
		"new":       {"_x8 1 1 1", "_x8 2 2 2"},
		"restarted": {"1x10", "1x8 2 2"},
		"unscraped": {"1x3 stale _ _ 1x3", "1x3 stale _ _ 1x3"},
	} {
		labels := fmt.Sprintf(`{namespace="ns",job="operator",pod=%q`, pod)
		series = append(series, promtoolSeries{"process_start_time_seconds" + labels + "}", values.start})
		for _, name := range []string{"s_total", "_gap_seconds_sum", "_gap_seconds_count"} {
			series = append(series, promtoolSeries{"stepdown_handover" + name + labels + `,cause="released"}`, values.counter})
		}
	}
	queries := dashboardQueries(t)
	var checks []string
	for metric, want := range map[string]int{"stepdown_handovers_total": 2, "stepdown_handover_gap_seconds_sum": 1} {
		query := queries[slices.IndexFunc(queries, func(q string) bool { return strings.Contains(q, metric) })]
		checks = append(checks, fmt.Sprintf(`{"expr": %q, "eval_time": "10m", "exp_samples": [{"labels": "{cause=\"released\"}", "value": %d}]}`, variables.Replace(query), want))
	}
	evaluate(t, series, checks)
}

// evaluate has promtool make the checks on series with one sample a minute.
func evaluate(t *testing.T, input []promtoolSeries, checks []string) {
	series, err := json.Marshal(input)
	file := filepath.Join(t.TempDir(), "tests.yaml")
	must(t, err, os.WriteFile(file, fmt.Appendf(nil, `{"tests": [{"interval": "1m", "input_series": %s, "promql_expr_test": [%s]}]}`,
		series, strings.Join(checks, ",")), 0o600))
	promtool(t, nil, "test", "rules", file)
}
