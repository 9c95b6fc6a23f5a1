package metricsserver

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
)

type fixedElector struct {
	prometheus.Collector
	status lease.Status
}

func (e fixedElector) Status() lease.Status { return e.status }

// reportingOn returns the pages and probes of a process in the given state.
func reportingOn(t *testing.T, runner lifecycle.Status, elector lease.Status) (get func(target, accept string) (int, string)) {
	gauge := prometheus.NewGauge(prometheus.GaugeOpts{Name: "of_the_elector"})
	s, err := newServer(func() lifecycle.Status { return runner }, fixedElector{gauge, elector}, Options{ProbeAddress: defaultMetricsAddress, Filter: askPassword})
	must(t, err)
	return func(target, accept string) (int, string) {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, target, nil)
		r.Header.Set("Accept", accept)
		r.Header.Set("Test-Password", password)
		s.protectedPages().ServeHTTP(w, r)
		return w.Code, w.Body.String()
	}
}

func TestLifecyclePage(t *testing.T) {
	const (
		asText = `Phase:      stopping
Unready:    shutting down
Lease:      ns/op
Holder:     a\nb
Identity:   me
Term left:  8.5s

NAME  ROLE        STATE     AGE
loop  write-loop  stopping  1m30s
`
		asJSON = `{"phase":"stopping","unready":"shutting down",` +
			`"lease":{"name":"ns/op","holder":"a\nb","identity":"me","leading":true,"remainingSeconds":8.5},` +
			`"goroutines":[{"name":"loop","role":"write-loop","state":"stopping","ageSeconds":90}]}` + "\n"
	)
	synctest.Test(t, func(t *testing.T) {
		get := reportingOn(t,
			lifecycle.Status{Phase: "stopping", Unready: errors.New("shutting down"), Goroutines: []lifecycle.Goroutine{
				{Name: "loop", Role: "write-loop", State: "stopping", Started: time.Now().Add(-90 * time.Second)},
			}},
			lease.Status{Lease: "ns/op", Holder: "a\nb", Identity: "me", Leading: true, Remaining: 8500 * time.Millisecond})
		for _, tc := range []struct{ query, accept, want string }{
			{"", "*/*", asText},
			{"?format=text", "application/json", asText},
			{"?format=json", "", asJSON},
			{"", "application/json", asJSON},
			{"?format=xml", "", "the format \"xml\" is unknown: use text or json\n"},
		} {
			if _, got := get("/debug/lifecycle"+tc.query, tc.accept); got != tc.want {
				t.Errorf("%q, accepting %q:\n%s\nwant:\n%s", tc.query, tc.accept, got, tc.want)
			}
		}
		if _, page := get("/metrics", ""); !strings.Contains(page, "of_the_elector 0") {
			t.Error("the elector's metrics are not served")
		}
	})
}

func TestAWedgeFailsLivenessAndIsShown(t *testing.T) {
	wedged := errors.New("it is stuck")
	for name, get := range map[string]func(string, string) (int, string){
		"runner":  reportingOn(t, lifecycle.Status{Wedged: wedged}, lease.Status{}),
		"elector": reportingOn(t, lifecycle.Status{}, lease.Status{Wedged: wedged}),
	} {
		for path, want := range map[string]int{"/healthz": 500, "/livez": 500, "/debug/lifecycle": 200} {
			if code, body := get(path, ""); code != want || strings.Contains(body, wedged.Error()) != (want == 200) {
				t.Errorf("%s, %s: got %d %q, want %d, and the cause only on the page", name, path, code, body, want)
			}
		}
	}
}

func TestProblemsAppearOnThePageAndInTheMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProcess(t, Options{Filter: askPassword})
		p.runner.Lead("loop", lifecycle.Task(func(ctx context.Context) error {
			problem := scope.CacheProblem{Resource: "widgets", Reason: "Forbidden", Err: errors.New("no\nway")}
			defer scope.ReportCache(ctx, problem)()
			defer scope.ReportCache(ctx, problem)()
			defer lifecycle.Track(ctx, "ns/a\n")()
			time.Sleep(3 * time.Minute)
			return nil
		}))
		p.start()
		time.Sleep(2 * time.Minute)
		p.expect(metricsURL+"/metrics", 200, "stepdown_stuck_work_items 1", `stepdown_cache_problems{reason="Forbidden",resource="widgets"} 2`, "stepdown_log_blocked 0")
		p.expect(metricsURL+"/debug/lifecycle", 200, `ns/a\n      loop       2m0s`, "widgets        Forbidden  no; way")
		p.expect(metricsURL+"/debug/lifecycle?format=json", 200,
			`"stuckWork":[{"goroutine":"loop","item":"ns/a\n","ageSeconds":120}]`, `{"resource":"widgets","reason":"Forbidden","message":"no; way"}`)

		time.Sleep(2 * time.Minute)
		if _, page := p.get(metricsURL+"/metrics", nil); strings.Contains(page, "stepdown_cache_problems") || !strings.Contains(page, "stepdown_stuck_work_items 0") {
			t.Errorf("the problems outlived their causes:\n%s", page)
		}
	})
}

func TestAPortThatAsksForNoCredentialsShowsNoErrorOrItem(t *testing.T) {
	const secret = "s3cr3t"
	admitAll := func(next http.Handler) http.Handler { return next }
	for name, c := range map[string]struct {
		filter func(http.Handler) http.Handler
		shown  bool
	}{"no filter": {nil, false}, "a filter that admits all": {admitAll, false}, "a password": {askPassword, true}} {
		inBubble(t, name, func(t *testing.T) {
			p := newProcess(t, Options{Filter: c.filter, Pprof: true})
			errSecret := errors.New("https://example.com/?token=" + secret)
			must(t, p.AddLiveCheck("own", func(*http.Request) error { return errSecret }))
			must(t, p.runner.Group("group", func(ctx context.Context, report func(error)) error {
				report(errSecret)
				<-ctx.Done()
				return nil
			}, func(context.Context, *lifecycle.Group) error { return nil }))
			p.runner.Lead("drains", func(ctx context.Context) error {
				defer scope.ReportCache(ctx, scope.CacheProblem{Resource: "widgets", Reason: "Forbidden", Err: errSecret})()
				defer lifecycle.Track(ctx, secret)()
				time.Sleep(3 * time.Minute)
				return nil
			})
			p.runner.Lead("fails", func(context.Context) error { time.Sleep(2 * time.Minute); return errSecret })
			p.start()
			time.Sleep(2*time.Minute + time.Second)

			for url, mayShow := range map[string]bool{
				probesURL + "/readyz": false, probesURL + "/readyz/lifecycle": false, probesURL + "/livez?verbose": false,
				metricsURL + "/metrics": false, metricsURL + "/debug/pprof/goroutine?debug=1": false,
				metricsURL + "/debug/lifecycle": true, metricsURL + "/debug/lifecycle?format=json": true,
			} {
				if code, body := p.get(url, nil); code == 0 || strings.Contains(body, secret) != (mayShow && c.shown) {
					t.Errorf("%s: got %d:\n%.2000s", url, code, body)
				}
			}
		})
	}
}
