package metricsserver

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

const scrape = "GET /metrics HTTP/1.1\r\nHost: localhost\r\n"

func TestARequestInProgressIsFinished(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProcess(t, Options{}).start()
		must(t, p.Handle("/slow", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			p.runner.Stop("test")
			select {
			case <-time.After(100 * time.Second):
				_, _ = io.WriteString(w, "finished")
			case <-r.Context().Done():
			}
		})))
		p.expect(metricsURL+"/slow", 200, "finished")
		must(t, p.wait())
	})
}

func TestAStalledClientIsCutOffAtTheShutdownTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, began := newProcess(t, Options{}).start(), time.Now()
		conn := p.send(scrape + "\r\n")
		p.stop()
		if err := p.wait(); err != nil || time.Since(began).Truncate(time.Second) != 118*time.Second {
			t.Errorf("got %v after %v, want nil just before the timeout", err, time.Since(began))
		}
		if n, _ := io.Copy(io.Discard, conn); n > 0 || strings.Contains(p.log.String(), "ERROR") {
			t.Errorf("want the client cut off quietly, but it read %d bytes, and the log is:\n%s", n, p.log)
		}
	})
}

func TestAConnectionWithNoRequestHoldsNothingUp(t *testing.T) {
	for name, sent := range map[string]string{"silent": "", "in the header": scrape, "between requests": scrape + "\r\n"} {
		inBubble(t, name, func(t *testing.T) {
			p, began := newProcess(t, Options{}).start(), time.Now()
			go io.Copy(io.Discard, p.send(sent)) //nolint:errcheck // only the request matters
			synctest.Wait()
			p.stop()
			if err := p.wait(); err != nil || time.Since(began) > time.Second {
				t.Errorf("got %v after %v, want nil at once", err, time.Since(began))
			}
		})
	}
}

func TestSilentConnectionsAreClosed(t *testing.T) {
	for name, tc := range map[string]struct {
		sent  string
		after time.Duration
	}{
		"in the header": {scrape, 10 * time.Second},
		"in the body":   {scrape + "Content-Length: 9\r\n\r\n", 30 * time.Second},
		"idle":          {scrape + "\r\n", 90 * time.Second},
	} {
		inBubble(t, name, func(t *testing.T) {
			p, began := newProcess(t, Options{}).start(), time.Now()
			_, _ = io.Copy(io.Discard, p.send(tc.sent))
			if got := time.Since(began).Truncate(time.Second); got != tc.after {
				t.Errorf("closed after %v, want %v", got, tc.after)
			}
		})
	}
}

func TestServerErrorsGoToTheContextualLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProcess(t, Options{}).start()
		must(t, p.Handle("/bug", http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic("a bug") })))
		p.expect(metricsURL+"/bug", 0)
		if log := p.log.String(); !strings.Contains(log, "HTTP server error") || !strings.Contains(log, "endpoint_test.go") {
			t.Errorf("the panic and its stack are not in:\n%s", log)
		}
		p.expect(metricsURL+"/metrics", 200)
	})
}

func TestHTTPFillsInOnlyMissingTimeouts(t *testing.T) {
	stopped, cancel := context.WithCancel(t.Context())
	cancel()
	for _, tc := range []struct {
		server       *http.Server
		header, idle time.Duration
	}{
		{&http.Server{}, readHeaderTimeout, idleTimeout},
		{&http.Server{ReadHeaderTimeout: 1, IdleTimeout: 2}, 1, 2},
		{&http.Server{ReadTimeout: time.Second}, 0, 0},
	} {
		tc.server.Addr = "127.0.0.1:0"
		must(t, HTTP(tc.server)(stopped, func(error) {}))
		if tc.server.ReadHeaderTimeout != tc.header || tc.server.IdleTimeout != tc.idle {
			t.Errorf("got %v and %v, want %v and %v", tc.server.ReadHeaderTimeout, tc.server.IdleTimeout, tc.header, tc.idle)
		}
	}
}

func TestHTTPRefusesAServerThatCannotWork(t *testing.T) {
	for _, server := range []*http.Server{nil, {}, {Addr: "127.0.0.1:0", TLSConfig: &tls.Config{}}} {
		if err := HTTP(server)(t.Context(), func(error) { t.Error("it reported") }); !errors.Is(err, lifecycle.ErrUsage) {
			t.Errorf("got %v, want bad usage", err)
		}
	}
}
