package store

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"

	"github.com/stepdown/stepdown/internal/conn"
)

// A sharedTransport stands in for a connection of the election's own when the config
// has a custom Transport, which cannot be copied in general. All Connections then use
// the same pool of sockets, so a new Connection would get the same broken socket as
// the one that it replaces. sharedTransport has that socket closed instead.
type sharedTransport struct {
	next http.RoundTripper
	// suspect is the socket of the latest request, until the server answers one.
	suspect atomic.Pointer[net.Conn]
}

// shareTransport wraps next. When lifetime ends, it closes the socket of the latest
// request, unless the server answered that request.
func shareTransport(lifetime context.Context, next http.RoundTripper) http.RoundTripper {
	t := &sharedTransport{next: next}
	context.AfterFunc(lifetime, func() {
		if socket := t.suspect.Load(); socket != nil && errors.Is(context.Cause(lifetime), errReplaced) {
			conn.Close(*socket, 0) // the Lease matters more than any write
		}
	})
	return t
}

func (t *sharedTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Query().Has("watch") {
		return t.next.RoundTrip(req) // a broken server still accepts a watch
	}
	trace := &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { t.suspect.Store(&info.Conn) }}
	resp, err := t.next.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), trace)))
	if err == nil && resp.StatusCode < http.StatusInternalServerError {
		t.suspect.Store(nil)
	}
	return resp, err
}
