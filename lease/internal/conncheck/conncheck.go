// Package conncheck replaces data connections that have stopped delivering.
//
// The problem: the election has a connection of its own. Behind a load balancer it can
// reach a healthy API server while the program's watches and writes hang on one that
// has lost etcd. The leader then keeps the Lease and does nothing. The broken server
// still answers pings and can still send bookmarks, so the transport sees no fault.
//
// The idea: the Lease changes once per retry period, so it is a heartbeat that passes
// through etcd. The Checker watches the Lease over each data connection, and compares
// what arrives with the election's own watch. A connection that stays behind is
// closed. client-go then opens a new one, and restarts its watches by itself. If the
// whole cluster is slow, both watches are, and nothing is closed.
//
// A request cannot choose its connection: the HTTP/2 transport gives it to the first
// one that has a free stream. So a check starts the moment that a data request lands
// on a new connection, when that connection is first in line. A check that lands
// elsewhere is cancelled before it is sent, and tried again later.
//
// HTTP/1.1 is not checked, because there every watch has a connection to itself.
package conncheck

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lease/internal/pacing"
	"github.com/stepdown/stepdown/lease/internal/store"
)

// crowded is the number of open requests at which a connection may soon have no
// stream left for its check. The API server allows at least 100.
const crowded = 32

// A Config connects a Checker to the election.
type Config struct {
	// Server is the election's API server. Requests to any other are left alone.
	Server *url.URL
	// Lease returns the Lease as seen through a transport that adds no credentials.
	Lease func(http.RoundTripper) (store.Store, error)
	// Replaced is called for each connection that is closed.
	Replaced func()
}

// A Checker checks the connections of all the transports that it wraps. Its methods
// are safe for concurrent use, and only Close blocks.
type Checker struct {
	config     Config
	ctx        context.Context
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	mu          sync.Mutex
	connections map[net.Conn]*connection
	election    electionState
	// replacements counts the replacements in a row that have not helped.
	replacements int
}

// electionState is what the Checker knows about the election's own connection.
type electionState struct {
	started bool
	timings pacing.Timings
	logger  klog.Logger
	// version is the last resourceVersion of the Lease that its watch delivered.
	version string
	// answers counts its successful requests.
	answers int
}

// A connection is an HTTP/2 connection that carries data requests.
type connection struct {
	socket *tls.Conn
	// transport is one that has this connection in its pool.
	transport http.RoundTripper
	// used is signalled whenever a data request lands on the connection.
	used chan struct{}

	// The Checker's mutex guards these.
	open     int
	lastUsed time.Time
	// stop ends the connection's monitor. It is nil if there is none yet.
	stop context.CancelFunc
}

// New returns a Checker that closes no connection until Start.
func New(config Config) *Checker {
	c := &Checker{config: config, connections: map[net.Conn]*connection{}}
	c.ctx, c.cancel = context.WithCancel(klog.NewContext(context.Background(), logr.Discard()))
	return c
}

// Start tells the Checker that the election has begun.
func (c *Checker) Start(logger klog.Logger, timings pacing.Timings) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.election.started, c.election.logger, c.election.timings = true, logger, timings
	c.monitorAll()
}

// Watched reports a version of the Lease that the election's own watch delivered.
func (c *Checker) Watched(version string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.election.version = version
}

// Answered reports that one of the election's own requests succeeded.
func (c *Checker) Answered() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.election.answers++
}

// Close ends the checks, and leaves the connections open. The returned channel is
// closed when the Checker's goroutines have ended.
func (c *Checker) Close() <-chan struct{} {
	c.mu.Lock()
	c.cancel()
	c.mu.Unlock()
	done := make(chan struct{})
	go func() {
		c.goroutines.Wait()
		close(done)
	}()
	return done
}

// Wrap returns a transport that shows the Checker the connections which next uses.
func (c *Checker) Wrap(next http.RoundTripper) http.RoundTripper { return &transport{c, next} }

type transport struct {
	checker *Checker
	next    http.RoundTripper
}

// WrappedRoundTripper lets client-go reach the transport to close connections.
func (t *transport) WrappedRoundTripper() http.RoundTripper { return t.next }

// checkKey marks the context of a check. A check passes through a wrapped transport
// if a config has more than one guard, and must not count as a data request there.
type checkKey struct{}

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	c, server := t.checker, t.checker.config.Server
	if server == nil || req.URL.Scheme != server.Scheme || req.URL.Host != server.Host || req.Context().Value(checkKey{}) != nil {
		return t.next.RoundTrip(req)
	}

	// The transport can retry a request on another connection.
	var current atomic.Pointer[connection]
	finished := func() { c.requestFinished(current.Swap(nil)) }
	trace := &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		c.requestFinished(current.Swap(c.requestStarted(info.Conn, t.next)))
	}}
	resp, err := t.next.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), trace)))
	switch {
	case err != nil:
		finished()
	case current.Load() != nil:
		resp.Body = &trackedBody{resp.Body, finished}
	}
	return resp, err
}

// A trackedBody calls finished when it has been read to its end, or is closed.
type trackedBody struct {
	io.ReadCloser
	finished func()
}

func (b *trackedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		b.finished()
	}
	return n, err
}

func (b *trackedBody) Close() error {
	defer b.finished()
	return b.ReadCloser.Close()
}

// requestStarted counts a request on socket. It returns nil if that is not an HTTP/2
// connection.
func (c *Checker) requestStarted(socket net.Conn, transport http.RoundTripper) *connection {
	tlsSocket, ok := socket.(*tls.Conn)
	if !ok || tlsSocket.ConnectionState().NegotiatedProtocol != "h2" {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	conn := c.connections[socket]
	if conn == nil {
		conn = &connection{socket: tlsSocket, transport: transport, used: make(chan struct{}, 1)}
		c.connections[socket] = conn
	}
	conn.open++
	conn.lastUsed = time.Now()
	select {
	case conn.used <- struct{}{}:
	default:
	}
	if conn.stop == nil {
		c.monitorAll()
	}
	return conn
}

func (c *Checker) requestFinished(conn *connection) {
	if conn == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	conn.open--
	conn.lastUsed = time.Now()
	// A program can stop before it campaigns, and then never calls Close.
	if conn.open == 0 && (!c.election.started || conn.stop == nil) {
		c.forget(conn)
	}
}

// monitorAll starts a monitor for each connection that has none. Before the election
// begins there is nothing to compare with, so it does so only if the connections are
// filling up, and a check would otherwise find no free stream later.
func (c *Checker) monitorAll() {
	needed := c.election.started
	for _, conn := range c.connections {
		needed = needed || conn.open >= crowded
	}
	if !needed || c.ctx.Err() != nil {
		return
	}
	for _, conn := range c.connections {
		if conn.stop == nil {
			var ctx context.Context
			ctx, conn.stop = context.WithCancel(context.WithValue(c.ctx, checkKey{}, true))
			m := &monitor{checker: c, conn: conn, replacements: c.replacements}
			c.goroutines.Go(func() { m.run(ctx) })
		}
	}
}

// forget stops checking conn. The caller holds the mutex.
func (c *Checker) forget(conn *connection) {
	if c.connections[conn.socket] == conn {
		delete(c.connections, conn.socket)
	}
	if conn.stop != nil {
		conn.stop()
	}
}
