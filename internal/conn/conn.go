// Package conn is the one place that closes data connections: those that carry the
// program's own watches and writes.
//
// # The problem
//
// A load balancer keeps a connection on one API server. If that server loses etcd, it
// still answers pings and can still send bookmarks, so the transport sees no fault, and
// everything on the connection hangs. Closing it is the only way to reach another
// server. client-go then dials again, and restarts its watches by itself.
//
// But closing is also destructive. A list starts again from its first byte, so on a slow
// link it may never end. A write is left with an unknown outcome, which holds up the next
// release of the Lease.
//
// # The rule
//
// A connection is closed only if all of these hold:
//
//   - Somebody has waited on it in vain, for something that a healthy server would have
//     sent. The [Checker] waits for the Lease's next renewal. An election that has to
//     share a connection waits for the answer to its own request.
//   - It is not delivering a response. If it is, then it is slow and not broken, and
//     what is awaited may just be queued behind that response.
//   - It has no write in flight, or else a write is hanging on it too.
//
// [Close] applies the rule. It knows what a connection carries from [Track].
package conn

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"
	"time"
)

const (
	// A response is being delivered once more than bookmarkSize bytes of it have come
	// with no pause of maxPause. A broken server's bookmarks are smaller, and a minute apart.
	bookmarkSize = 4 << 10
	maxPause     = 2 * time.Second
)

// mu guards connections, and every field of a connection or a request that changes.
// They are global because client-go shares one connection between all clients that have
// the same TLS settings, whichever config they were made from.
var (
	mu          sync.Mutex
	connections = map[net.Conn]*connection{}
)

// A connection is known for as long as it has a request or a monitor.
type connection struct {
	socket   net.Conn
	requests map[*request]struct{}
	monitors int
	// usedAt is when a request last began or ended.
	usedAt time.Time
	// deliveredAt is when a response was last seen to be flowing.
	deliveredAt time.Time
}

func (c *connection) isDelivering() bool { return time.Since(c.deliveredAt) < maxPause }

func (c *connection) forgetIfUnused() {
	if len(c.requests) == 0 && c.monitors == 0 {
		delete(connections, c.socket)
	}
}

// IsDelivering reports whether a response is flowing on the connection.
func IsDelivering(socket net.Conn) bool {
	mu.Lock()
	defer mu.Unlock()
	return connections[socket] != nil && connections[socket].isDelivering()
}

// Close closes a connection on which the caller has waited in vain, if the rule allows
// it, and reports whether it did. A write counts as hanging once it has been in flight
// for hangingAfter.
func Close(socket net.Conn, hangingAfter time.Duration) bool {
	if socket == nil || !mayClose(socket, hangingAfter) {
		return false
	}
	// Close the socket under TLS, because a TLS close first tries to write to the server.
	if secure, ok := socket.(*tls.Conn); ok {
		socket = secure.NetConn()
	}
	return socket.Close() == nil
}

func mayClose(socket net.Conn, hangingAfter time.Duration) bool {
	mu.Lock()
	defer mu.Unlock()
	c := connections[socket]
	if c == nil {
		return true // it is idle, or closed already
	}
	var writing, hanging bool
	for r := range c.requests {
		writing = writing || r.isWrite
		hanging = hanging || r.isWrite && time.Since(r.sentAt) >= hangingAfter
	}
	return !c.isDelivering() && (!writing || hanging)
}

// Track returns a transport that shows [Close] the requests that pass through it.
// Tracking a request twice does no harm.
func Track(next http.RoundTripper) http.RoundTripper { return &transport{next: next} }

type transport struct {
	next http.RoundTripper
	// checker is nil unless the connections are to be monitored.
	checker *Checker
}

// WrappedRoundTripper lets client-go reach the transport to close idle connections.
func (t *transport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Context().Value(checkKey{}) != nil {
		return t.next.RoundTrip(req) // a check must not make its connection look used
	}
	r := &request{isWrite: req.Method != http.MethodGet, sentAt: time.Now()}
	trace := &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		mu.Lock()
		defer mu.Unlock()
		r.leave() // the transport can retry a request on another connection
		r.join(info.Conn)
		if t.checker != nil {
			t.checker.used(r.conn, req.URL, t.next)
		}
	}}
	resp, err := t.next.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), trace)))
	if err != nil || resp.StatusCode == http.StatusSwitchingProtocols {
		r.finish() // an upgraded connection belongs to its caller, who needs the body as it is
		return resp, err
	}
	r.body, resp.Body = resp.Body, r
	return resp, nil
}

// A request is in flight until its response has been read to the end, or closed. It
// stands in for the body of that response.
type request struct {
	isWrite bool
	sentAt  time.Time
	conn    *connection // nil unless the request is in flight

	// These belong to whoever reads the body. burst counts the bytes since the last pause.
	body   io.ReadCloser
	readAt time.Time
	burst  int
}

func (r *request) join(socket net.Conn) {
	if connections[socket] == nil {
		connections[socket] = &connection{socket: socket, requests: map[*request]struct{}{}}
	}
	r.conn = connections[socket]
	r.conn.requests[r], r.conn.usedAt = struct{}{}, time.Now()
}

func (r *request) leave() {
	if c := r.conn; c != nil {
		delete(c.requests, r)
		r.conn, c.usedAt = nil, time.Now()
		c.forgetIfUnused()
	}
}

func (r *request) finish() {
	mu.Lock()
	defer mu.Unlock()
	r.leave()
}

func (r *request) Read(p []byte) (int, error) {
	n, err := r.body.Read(p)
	if time.Since(r.readAt) >= maxPause {
		r.burst = 0
	}
	r.readAt, r.burst = time.Now(), r.burst+n
	if n > 0 && r.burst > bookmarkSize {
		mu.Lock()
		if r.conn != nil {
			r.conn.deliveredAt = r.readAt
		}
		mu.Unlock()
	}
	if err != nil {
		r.finish()
	}
	return n, err
}

func (r *request) Close() error {
	defer r.finish()
	return r.body.Close()
}
