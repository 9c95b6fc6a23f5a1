package conn

import (
	"context"
	"crypto/tls"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
)

// crowded is the number of open requests at which a connection may soon have no stream
// left for its check. The API server allows at least 100.
const crowded = 32

// A Checker finds the data connections that have fallen behind the election's.
//
// The election has a connection of its own. It can reach a healthy API server while the
// program's watches and writes hang on a broken one, and the leader then keeps the Lease
// and does nothing. But the Lease changes once per retry period, so it is a heartbeat that
// passes through etcd. The Checker watches the Lease over each data connection, and
// compares what arrives with the election's own watch. If the whole cluster is slow, both
// watches are, and nothing is closed.
//
// A request cannot choose its connection: the HTTP/2 transport gives it to the first one
// that has a free stream. So a check starts the moment that a data request lands on a new
// connection, when that connection is first in line. A check that lands elsewhere is
// cancelled before it is sent, and tried again later.
//
// HTTP/1.1 is not checked, because there every watch has a connection to itself.
//
// The methods of a Checker are safe for concurrent use, and none of them blocks.
type Checker struct {
	config     Config
	ctx        context.Context
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	// The package's mutex guards the rest.
	monitors map[*connection]*monitor
	election election
	// replacements counts the replacements in a row that have not helped.
	replacements int
}

// A Config connects a Checker to the election.
type Config struct {
	// Server is the election's API server. Connections to any other are not checked.
	Server *url.URL
	// WatchLease watches the Lease through transport, and passes each of its versions to seen.
	WatchLease func(ctx context.Context, transport http.RoundTripper, seen func(version string)) error
	// Replaced is called for each connection that the Checker closes.
	Replaced func()
}

// election is what a Checker knows of the election.
type election struct {
	// leaseDuration is zero until the election has begun.
	leaseDuration time.Duration
	logger        klog.Logger
	// version is the last resourceVersion of the Lease that its watch delivered.
	version string
}

// checkKey marks the context of a check.
type checkKey struct{}

// NewChecker returns a Checker that closes no connection until Start.
func NewChecker(config Config) *Checker {
	c := &Checker{config: config, monitors: map[*connection]*monitor{}}
	ctx := context.WithValue(context.Background(), checkKey{}, true)
	c.ctx, c.cancel = context.WithCancel(klog.NewContext(ctx, logr.Discard()))
	return c
}

// Wrap is [Track], and also has the connections of next checked.
func (c *Checker) Wrap(next http.RoundTripper) http.RoundTripper { return &transport{next, c} }

// Start tells the Checker that the election has begun.
func (c *Checker) Start(logger klog.Logger, leaseDuration time.Duration) {
	mu.Lock()
	defer mu.Unlock()
	c.election.logger, c.election.leaseDuration = logger, leaseDuration
	c.startMonitors()
}

// Watched reports a version of the Lease that the election's own watch delivered.
func (c *Checker) Watched(version string) {
	mu.Lock()
	defer mu.Unlock()
	c.election.version = version
}

// Close ends the checks, and leaves the connections open. The returned channel is closed
// when the Checker's goroutines have ended.
func (c *Checker) Close() <-chan struct{} {
	mu.Lock()
	c.cancel() // under the lock, so that no monitor starts during the wait
	mu.Unlock()
	done := make(chan struct{})
	go func() {
		c.goroutines.Wait()
		close(done)
	}()
	return done
}

// used is called, with the mutex held, when a data request has landed on conn.
func (c *Checker) used(conn *connection, target *url.URL, transport http.RoundTripper) {
	server := c.config.Server
	secure, ok := conn.socket.(*tls.Conn)
	if server == nil || target.Scheme != server.Scheme || target.Host != server.Host || !ok || secure.ConnectionState().NegotiatedProtocol != "h2" {
		return
	}
	if c.monitors[conn] == nil {
		c.monitors[conn] = &monitor{checker: c, conn: conn, transport: transport, used: make(chan struct{}, 1)}
	}
	select {
	case c.monitors[conn].used <- struct{}{}:
	default:
	}
	c.startMonitors()
}

// startMonitors starts those that are not running yet. Before the election there is
// nothing to compare with, so it does so only if a connection is filling up, and its
// check would otherwise find no free stream later.
func (c *Checker) startMonitors() {
	needed := c.election.leaseDuration > 0
	for conn, m := range c.monitors {
		needed = needed || len(conn.requests) >= crowded
		if !m.running && len(conn.requests) == 0 {
			delete(c.monitors, conn)
		}
	}
	if !needed || c.ctx.Err() != nil {
		return
	}
	for conn, m := range c.monitors {
		if !m.running {
			m.running, m.replacements = true, c.replacements
			conn.monitors++
			c.goroutines.Go(m.run)
		}
	}
}
