package conn

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"testing"
	"testing/synctest"
	"time"
)

// A link is a transport with one connection. Each response sends a piece of the given
// size after each pause, until it is closed.
type link struct {
	net.Conn
	piece  int
	pause  time.Duration
	closed bool
}

func (l *link) Close() error { l.closed = true; return nil }

func (l *link) RoundTrip(req *http.Request) (*http.Response, error) {
	httptrace.ContextClientTrace(req.Context()).GotConn(httptrace.GotConnInfo{Conn: l})
	body, writer := io.Pipe()
	go func() {
		for {
			select {
			case <-time.After(l.pause):
				_, _ = writer.Write(make([]byte, l.piece))
			case <-req.Context().Done():
				_ = writer.Close()
				return
			}
		}
	}()
	return &http.Response{StatusCode: http.StatusOK, Body: body}, nil
}

func TestTheRule(t *testing.T) {
	const waited, never = 10 * time.Second, time.Hour
	for name, tc := range map[string]struct {
		method       string
		link         link
		hangingAfter time.Duration
		closes       bool
	}{
		"a silent watch":                 {http.MethodGet, link{pause: time.Hour}, never, true},
		"a watch with bookmarks":         {http.MethodGet, link{piece: 600, pause: time.Second * 3}, never, true},
		"a list that trickles":           {http.MethodGet, link{piece: 600, pause: time.Second}, 0, false},
		"a list that has stopped":        {http.MethodGet, link{piece: 1 << 20, pause: 7 * time.Second}, never, true},
		"a write that may yet be served": {http.MethodPatch, link{pause: time.Hour}, 2 * waited, false},
		"a write that hangs":             {http.MethodPatch, link{pause: time.Hour}, waited / 2, true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				// Two configs that share a connection each have a wrapper of their own.
				resp, err := Track(Track(&tc.link)).RoundTrip(httptest.NewRequestWithContext(t.Context(), tc.method, "/", nil)) //nolint:bodyclose // the goroutine below closes it
				if err != nil {
					t.Fatal(err)
				}
				go func() {
					defer resp.Body.Close()
					_, _ = io.Copy(io.Discard, resp.Body)
				}()
				time.Sleep(waited)
				if got := Close(&tc.link, tc.hangingAfter); got != tc.closes || tc.link.closed != tc.closes {
					t.Errorf("Close returned %v and the connection is closed: %v, want %v", got, tc.link.closed, tc.closes)
				}
			})
			if len(connections) > 0 {
				t.Error("a connection is remembered after its last request")
			}
		})
	}
}
