package production

import (
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// Dashboards and alerts are written against these, so a change breaks users.
var promisedSeries = []string{
	"leader_election_master_status{name}",
	"rest_client_request_duration_seconds_bucket{host,verb,le}",
	"rest_client_request_duration_seconds_count{host,verb}",
	"rest_client_request_duration_seconds_sum{host,verb}",
	"rest_client_requests_total{code,host,method}",
	"stepdown_build_info{goversion,revision,version}",
	"stepdown_data_connections_replaced_total{name}",
	"stepdown_goroutines{role}",
	"stepdown_handover_catch_up_seconds_bucket{le}",
	"stepdown_handover_catch_up_seconds_count",
	"stepdown_handover_catch_up_seconds_sum",
	"stepdown_handover_gap_seconds_bucket{cause,le}",
	"stepdown_handover_gap_seconds_count{cause}",
	"stepdown_handover_gap_seconds_sum{cause}",
	"stepdown_handovers_total{cause}",
	"stepdown_last_handover_info{cause,previous_holder}",
	"stepdown_lease_can_campaign{name}",
	"stepdown_lease_losses_total{name}",
	"stepdown_lease_renewal_duration_seconds_bucket{name,le}",
	"stepdown_lease_renewal_duration_seconds_count{name}",
	"stepdown_lease_renewal_duration_seconds_sum{name}",
	"stepdown_lease_renewal_failures_total{name}",
	"stepdown_lease_terms_total{name}",
	"stepdown_log_blocked",
	"stepdown_phase{phase}",
	"stepdown_refused_writes_total{name}",
	"stepdown_shutdown_step_seconds{step}",
	"stepdown_stuck_work_items",
	"stepdown_unguarded_writes_total",
	"workqueue_adds_total{name}",
	"workqueue_depth{name}",
	"workqueue_longest_running_processor_seconds{name}",
	"workqueue_queue_duration_seconds_bucket{name,le}",
	"workqueue_queue_duration_seconds_count{name}",
	"workqueue_queue_duration_seconds_sum{name}",
	"workqueue_retries_total{name}",
	"workqueue_unfinished_work_seconds{name}",
	"workqueue_work_duration_seconds_bucket{name,le}",
	"workqueue_work_duration_seconds_count{name}",
	"workqueue_work_duration_seconds_sum{name}",
}

// The final scrape is the one that has every series.
func TestTheMetricsAreThosePromised(t *testing.T) {
	a := parallel(t, lasting...).Leader("a", "--metrics-final-scrape=1h", "--shutdown-timeout=2h")
	a.Proxy.Inject(proxy.Reset().Once(), proxy.Claim)
	a.Renews(3)
	a.Send(syscall.SIGTERM)
	a.Logs("Waiting for a final scrape")
	metrics := page(t, a, "/metrics")

	promtool(t, strings.NewReader(metrics), "check", "metrics")
	contains(t, metrics, "\ngo_goroutines ", "\nprocess_cpu_seconds_total ", `stepdown_lease_terms_total{name="mirror"} 1`,
		`stepdown_lease_losses_total{name="mirror"} 0`, `stepdown_lease_renewal_failures_total{name="mirror"} 1`)

	series, labelValue := sets.New[string](), regexp.MustCompile(`="[^"]*"`)
	for line := range strings.Lines(labelValue.ReplaceAllString(metrics, "")) {
		if name, _, _ := strings.Cut(line, " "); name != "#" && !strings.HasPrefix(name, "go_") && !strings.HasPrefix(name, "process_") {
			series.Insert(name)
		}
	}
	// These appear only once client-go has had to retry or to wait.
	series.Delete("rest_client_request_retries_total{code,host,verb}", "rest_client_rate_limiter_duration_seconds_bucket{host,verb,le}",
		"rest_client_rate_limiter_duration_seconds_count{host,verb}", "rest_client_rate_limiter_duration_seconds_sum{host,verb}")
	if got := sets.List(series); !slices.Equal(got, promisedSeries) {
		t.Errorf("got the series %q, want %q", got, promisedSeries)
	}
}
