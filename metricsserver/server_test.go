package metricsserver

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stepdown/stepdown/lifecycle"
)

func TestServesFromFirstToLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProcess(t, Options{Version: "v1.2.3"})
		synced := make(chan struct{})
		p.runner.Serve("slow", func(ctx context.Context, report func(error)) error {
			report(errors.New("warming up"))
			<-synced
			report(nil)
			<-ctx.Done()
			return nil
		})
		p.runner.Lead("loop", func(ctx context.Context) error {
			<-ctx.Done()
			time.Sleep(time.Minute)
			return nil
		})

		p.start()
		p.expect(probesURL+"/readyz", 500, "[-]lifecycle failed")
		p.expect(probesURL+"/livez", 200)
		p.expect(metricsURL+"/metrics", 200, `stepdown_phase{phase="starting"} 1`, `version="v1.2.3"} 1`, "go_goroutines")

		close(synced)
		synctest.Wait()
		p.expect(probesURL+"/readyz", 200)
		p.expect(metricsURL+"/metrics", 200, `{phase="starting"} 0`, `{phase="leading"} 1`, `stepdown_goroutines{role="server"} 2`)

		p.stop()
		time.Sleep(59 * time.Second)
		p.expect(probesURL+"/readyz", 500, "[-]lifecycle failed")
		p.expect(probesURL+"/healthz", 200)
		p.expect(metricsURL+"/metrics", 200, `{phase="stopping"} 1`, `{role="write-loop"} 1`)

		must(t, p.wait())
		p.expect(metricsURL+"/metrics", 0, "refused")
		p.expect(probesURL+"/livez", 0, "refused")
	})
}

func TestWhatEachAddressServes(t *testing.T) {
	deny := func(http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) })
	}
	for name, tc := range map[string]struct {
		opts Options
		want map[string]int
	}{
		"by default": {Options{}, map[string]int{
			metricsURL + "/extra": 204, metricsURL + "/debug/lifecycle": 200, metricsURL + "/debug/pprof/": 404, metricsURL + "/readyz": 404,
			probesURL + "/extra": 404, probesURL + "/debug/lifecycle": 404, probesURL + "/metrics": 404,
		}},
		"filtered": {Options{Filter: deny, Pprof: true}, map[string]int{
			metricsURL + "/metrics": 403, metricsURL + "/extra": 403, metricsURL + "/debug/lifecycle": 403, metricsURL + "/debug/pprof/": 403,
			probesURL + "/readyz": 200, probesURL + "/debug/pprof/": 404,
		}},
		"shared":      {Options{Filter: deny, ProbeAddress: ":8080"}, map[string]int{metricsURL + "/metrics": 403, metricsURL + "/readyz": 200, probesURL: 0}},
		"metrics off": {Options{MetricsAddress: "0"}, map[string]int{metricsURL: 0, probesURL + "/readyz": 200}},
		"probes off":  {Options{ProbeAddress: "0"}, map[string]int{metricsURL + "/metrics": 200, probesURL: 0}},
		"both off":    {Options{MetricsAddress: "0", ProbeAddress: "0"}, map[string]int{metricsURL: 0, probesURL: 0}},
	} {
		inBubble(t, name, func(t *testing.T) {
			p := newProcess(t, tc.opts).start()
			must(t, p.Handle("/extra", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })))
			for url, code := range tc.want {
				p.expect(url, code)
			}
			p.stop()
			must(t, p.wait())
		})
	}
}

func TestFinalScrape(t *testing.T) {
	const patience = 30 * time.Second
	for name, tc := range map[string]struct {
		opts      Options
		meanwhile func(*process) // ten seconds into the wait
		exit      time.Duration
	}{
		"comes": {Options{FinalScrape: patience}, func(p *process) {
			p.expect(metricsURL+"/metrics", 200, `{role="write-loop"} 0`, `stepdown_shutdown_step_seconds{step="release"}`)
		}, 10 * time.Second},
		"never comes": {Options{FinalScrape: patience}, func(p *process) {
			p.expect(metricsURL+"/debug/lifecycle", 200)
			go io.Copy(io.Discard, p.send("HEAD /metrics HTTP/1.0\r\n\r\n")) //nolint:errcheck // only the request matters
		}, patience},
		"yields to the timeout": {Options{FinalScrape: time.Hour}, func(*process) {}, 118 * time.Second},
		"cannot come":           {Options{FinalScrape: patience, MetricsAddress: "0"}, nil, 0},
		"is not asked for":      {Options{}, nil, 0},
	} {
		inBubble(t, name, func(t *testing.T) {
			p, began := newProcess(t, tc.opts).start(), time.Now()
			p.stop()
			if tc.meanwhile != nil {
				time.Sleep(10 * time.Second)
				tc.meanwhile(p)
			}
			if err := p.wait(); err != nil || time.Since(began).Truncate(time.Second) != tc.exit {
				t.Errorf("got %v after %v, want nil after %v", err, time.Since(began), tc.exit)
			}
		})
	}
}

func TestAScrapeThatBeganEarlierIsNotFinal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, began := newProcess(t, Options{FinalScrape: time.Minute}).start(), time.Now()
		must(t, p.Register(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "slow"}, func() float64 {
			time.Sleep(2 * time.Second)
			return 1
		})))
		time.AfterFunc(time.Second, func() { p.runner.Stop("test") })
		p.expect(metricsURL+"/metrics", 200, "slow 1")
		if err := p.wait(); err != nil || time.Since(began) < time.Minute {
			t.Errorf("got %v after %v, want nil after the whole wait", err, time.Since(began))
		}
	})
}

func TestAPortInUseLeavesNothingBound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProcess(t, Options{})
		p.Server.bind = func(network, address string) (net.Listener, error) {
			if address == defaultProbeAddress {
				return nil, syscall.EADDRINUSE
			}
			return p.network.bind(network, address)
		}
		if err := p.start().wait(); !errors.Is(err, syscall.EADDRINUSE) || !strings.Contains(err.Error(), "probes address") {
			t.Errorf("got %v", err)
		}
		p.expect(metricsURL, 0, "refused")
	})
}

func TestBadOptions(t *testing.T) {
	for want, opts := range map[string]Options{
		`metrics address "8080"`: {MetricsAddress: "8080"},
		`probe address ":70000"`: {ProbeAddress: ":70000"},
		"only one of":            {Secure: true, CertFile: "tls.crt"},
		"plain HTTP":             {ClientCAFile: "ca.crt"},
		"final scrape is -1s":    {FinalScrape: -time.Second},
	} {
		if _, err := New(lifecycle.New(lifecycle.Options{}), opts); !errors.Is(err, lifecycle.ErrUsage) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want bad usage with %q", err, want)
		}
	}
	if _, err := New(nil, Options{}); !errors.Is(err, lifecycle.ErrUsage) {
		t.Errorf("without a runner: got %v, want bad usage", err)
	}
}

func TestBadAdditions(t *testing.T) {
	p := newProcess(t, Options{ProbeAddress: defaultMetricsAddress})
	pass := func(*http.Request) error { return nil }
	for name, err := range map[string]error{
		"a path that is taken":  p.Handle("/metrics", http.NotFoundHandler()),
		"a shared probe's path": p.Handle("/readyz", http.NotFoundHandler()),
		"no handler":            p.Handle("/extra", nil),
		"a name that is taken":  p.AddReadyCheck("lifecycle", pass),
		"a name on two lines":   p.AddLiveCheck("a\nb", pass),
		"no check":              p.AddLiveCheck("a", nil),
		"a metric twice":        p.Register(prometheus.NewGauge(prometheus.GaugeOpts{Name: "stepdown_phase"})),
		"no collector":          p.Register(nil),
	} {
		if err == nil {
			t.Errorf("%s was accepted", name)
		}
	}
}
