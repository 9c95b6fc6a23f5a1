package conn

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/resourceversion"
)

const (
	// tick is how often a monitor compares. It measures a lag by counting ticks, so that
	// time in which the process was frozen is not held against a connection.
	tick = 500 * time.Millisecond

	// A balancer may send a new connection to the same broken server, so the first few
	// replacements in a row are quick. After that the allowed lag doubles each time.
	quickReplacements = 3
	maxDoublings      = 5
)

// A monitor checks one connection.
type monitor struct {
	checker *Checker
	conn    *connection
	// transport is one that has the connection in its pool.
	transport http.RoundTripper
	// used is signalled whenever a data request lands on the connection.
	used    chan struct{}
	running bool

	// Once it runs, only the monitor's own goroutine uses the rest.

	// replacements is how many replacements in a row led to this connection.
	replacements int
	// last is the latest check, which may still be running.
	last *check
	// compared is the election's version at the last tick. awaited is the version that
	// the connection has to show next, if any, and lag is how long it has had for that.
	compared, awaited string
	lag               time.Duration
}

// A check is one watch of the Lease over a data connection.
type check struct {
	sentAt time.Time
	// versionAtSend is the election's version at sentAt.
	versionAtSend string

	// landed is set once the check has been given the right connection.
	landed atomic.Bool
	// version is the last resourceVersion that the watch delivered.
	version atomic.Pointer[string]
	// err may be read once ended is set.
	err   error
	ended atomic.Bool
}

// run returns when the connection has been closed, or is no longer in use.
func (m *monitor) run() {
	ctx, cancel := context.WithCancel(m.checker.ctx)
	defer cancel()
	defer m.forget()
	ticker := time.NewTicker(tick)
	defer ticker.Stop()

	for ticked := false; ; {
		mu.Lock()
		e, open, usedAt, delivering := m.checker.election, len(m.conn.requests) > 0, m.conn.usedAt, m.conn.isDelivering()
		mu.Unlock()

		if !open && time.Since(usedAt) > e.leaseDuration {
			return // the check must not keep an idle connection open
		}
		if ticked {
			// The heartbeat may be queued behind a large response, so the wait for it
			// begins only when that has passed.
			if m.lag += tick; !m.isBehind(e) || delivering {
				m.lag = 0
			}
			if limit := m.maxLag(e); m.lag > limit && Close(m.conn.socket, limit) {
				m.reportReplaced(e)
				return
			}
		}
		// Without new requests, a connection that has been closed would be checked for ever.
		if m.last == nil || (open || usedAt.After(m.last.sentAt)) && m.last.needsRepeating(e) {
			m.startCheck(ctx, e)
		}

		select {
		case <-ticker.C:
			ticked = true
		case <-m.used:
			ticked = false
		case <-ctx.Done():
			return
		}
	}
}

// maxLag is how far the connection may fall behind the election's.
func (m *monitor) maxLag(e election) time.Duration {
	doublings := min(max(0, m.replacements-quickReplacements+1), maxDoublings)
	return min(max(e.leaseDuration/4, 2*time.Second), 10*time.Second) << doublings
}

// needsRepeating reports whether c has ended and another check should start. Unless c was
// never sent, that takes news from the election's watch. So the checks send nothing during
// an outage, or without the right to watch the Lease.
func (c *check) needsRepeating(e election) bool {
	return c.ended.Load() && (!c.landed.Load() || e.version != c.versionAtSend)
}

func (m *monitor) startCheck(ctx context.Context, e election) {
	if m.last == nil {
		m.compared = e.version
	}
	c := &check{sentAt: time.Now(), versionAtSend: e.version}
	m.last = c

	ctx, cancel := context.WithCancel(ctx)
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		c.landed.Store(info.Conn == m.conn.socket)
		if info.Conn != m.conn.socket {
			cancel()
		}
	}})
	m.checker.goroutines.Go(func() {
		defer c.ended.Store(true)
		defer cancel()
		c.err = m.checker.config.WatchLease(ctx, m.transport, func(version string) { c.version.Store(&version) })
	})
}

// isBehind reports whether the election's connection has shown a version of the Lease
// that this one has not.
func (m *monitor) isBehind(e election) bool {
	// Only a version that arrives while the connection is being checked is awaited. An
	// older one may never show up, as after a deletion or a restore of etcd.
	if m.awaited == "" && e.version != m.compared {
		m.awaited = e.version
	}
	m.compared = e.version

	if !m.last.landed.Load() || m.last.ended.Load() && !serverFailed(m.last.err) {
		m.awaited = "" // there is no evidence against the connection, which may even be closed
	}
	if shown := m.last.version.Load(); shown != nil && m.awaited != "" {
		// Versions that cannot be ordered get the benefit of the doubt.
		if order, err := resourceversion.CompareResourceVersion(*shown, m.awaited); order >= 0 || err != nil {
			m.awaited = ""
			m.endBackoff()
		}
	}
	return m.awaited != ""
}

// serverFailed reports whether the server answered that it cannot serve a request. A
// watch cache that has lost etcd answers 429 with a Status. Priority and fairness answers
// 429 in plain text, and that server is only busy.
func serverFailed(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	cacheNotReady := apierrors.IsTooManyRequests(err) && !apierrors.IsUnexpectedServerError(err)
	return ok && status.Status().Code >= http.StatusInternalServerError || cacheNotReady
}

// endBackoff is for a healthy connection, which may have come from a replacement.
func (m *monitor) endBackoff() {
	if m.replacements > 0 {
		mu.Lock()
		defer mu.Unlock()
		m.replacements, m.checker.replacements = 0, 0
	}
}

func (m *monitor) reportReplaced(e election) {
	mu.Lock()
	m.checker.replacements = m.replacements + 1
	mu.Unlock()
	m.checker.config.Replaced()
	e.logger.Info("Warning: replacing a data connection, because it has fallen behind the election's connection: one API server may be broken",
		"server", m.conn.socket.RemoteAddr().String(), "behind", m.lag)
}

func (m *monitor) forget() {
	mu.Lock()
	defer mu.Unlock()
	delete(m.checker.monitors, m.conn)
	m.conn.monitors--
	m.conn.forgetIfUnused()
}
