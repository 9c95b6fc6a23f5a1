package metricsserver

import (
	"errors"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
)

func TestChecks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProcess(t, Options{}).start()
		must(t, p.AddReadyCheck("db", func(*http.Request) error { return errors.Join(errors.New("down"), errors.New("\x1b[2J")) }))
		must(t, p.AddLiveCheck("ping", func(*http.Request) error { return nil }))
		for _, tc := range []struct {
			path string
			code int
			body string
		}{
			{"/livez", 200, "ok"},
			{"/healthz/?verbose", 200, "[+]lifecycle ok\n[+]ping ok\nhealthz check passed\n"},
			{"/readyz", 500, "[-]db failed: reason withheld\n[+]lifecycle ok\nreadyz check failed\n"},
			{"/readyz?exclude=db", 200, "ok"},
			{"/readyz?exclude=db,x&verbose", 200, "[+]db excluded: ok\n[+]lifecycle ok\n" +
				"warn: some health checks cannot be excluded: no matches for [\"x\"]\nreadyz check passed\n"},
			{"/readyz/lifecycle", 200, "ok"},
			{"/readyz/db", 500, "failed: reason withheld\n"},
			{"/readyz/ping", 404, "404 page not found\n"},
		} {
			if code, body := p.get(probesURL+tc.path, nil); code != tc.code || body != tc.body {
				t.Errorf("%s: got %d %q, want %d %q", tc.path, code, body, tc.code, tc.body)
			}
		}
		if n := strings.Count(p.log.String(), `down; \\x1b[2J`); n != 1 {
			t.Errorf("the reason was logged %d times, want once:\n%s", n, p.log)
		}
	})
}
