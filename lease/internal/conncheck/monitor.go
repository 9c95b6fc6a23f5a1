package conncheck

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/resourceversion"

	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/pacing"
	"github.com/stepdown/stepdown/lease/internal/store"
)

const (
	// tick is how often a monitor compares. It measures a lag by counting ticks, so
	// that time in which the process was frozen is not held against a connection.
	tick = 500 * time.Millisecond

	// A balancer may send a new connection to the same broken server, so the first few
	// replacements in a row are quick. After that the allowed lag doubles each time.
	quickReplacements = 3
	maxDoublings      = 5
)

var errWrongConnection = errors.New("the check landed on another connection")

// maxLag is how far a data connection may fall behind the election's.
func maxLag(t pacing.Timings) time.Duration {
	return min(max(t.LeaseDuration/4, 2*time.Second), 10*time.Second)
}

// A monitor checks one connection. Only its own goroutine uses it.
type monitor struct {
	checker *Checker
	conn    *connection
	// replacements is how many replacements in a row led to this connection.
	replacements int

	// last is the latest check, which may still be running.
	last *check
	// watchForbidden makes each further check a read.
	watchForbidden bool
	// answersBefore is the election's count of answers when we sent the oldest read that
	// has not succeeded.
	answersBefore int

	// compared is the election's version at the last tick. awaited is the version that
	// the connection has to show next, if any, and lag is how long it has had for that.
	compared, awaited string
	lag               time.Duration
}

// A check is one watch or read of the Lease over a data connection.
type check struct {
	isRead bool
	sentAt time.Time
	// election is the state of the election's connection at sentAt.
	election electionState

	// landed is set once the check has been given the right connection.
	landed atomic.Bool
	// version is the last resourceVersion that the watch delivered.
	version atomic.Pointer[string]
	// err may be read once ended is set.
	err   error
	ended atomic.Bool
}

// run returns when the connection has been closed, or is no longer in use.
func (m *monitor) run(ctx context.Context) {
	c := m.checker
	lease, err := c.config.Lease(m.conn.transport)
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for ticked := false; ctx.Err() == nil; {
		c.mu.Lock()
		e, open, lastUsed := c.election, m.conn.open, m.conn.lastUsed
		if open == 0 && time.Since(lastUsed) > e.timings.LeaseDuration {
			c.forget(m.conn) // the check must not keep an idle connection open
		}
		c.mu.Unlock()

		switch {
		case ctx.Err() != nil:
		case err != nil:
			// The election's client is built from the same config, and reports this error.
		case ticked && m.broken(e):
			m.replace(e)
			return
		case m.last == nil || (open > 0 || lastUsed.After(m.last.sentAt)) && m.checkDue(e):
			m.startCheck(ctx, lease, e)
		}

		select {
		case <-ticker.C:
			ticked = true
		case <-m.conn.used:
			ticked = false
		case <-ctx.Done():
		}
	}
}

// checkDue reports whether the last check has ended and another should start. Unless
// the last one was never sent, that takes news from the election's connection, so the
// checks send nothing during an outage.
func (m *monitor) checkDue(e electionState) bool {
	last := m.last
	switch {
	case !last.ended.Load():
		return false
	case !last.landed.Load():
		return true
	case last.isRead && serverFailed(last.err):
		return e.answers != last.election.answers
	case last.isRead || apierrors.IsForbidden(last.err) || apierrors.IsUnauthorized(last.err):
		news := e.answers != last.election.answers || e.version != last.election.version
		return news && time.Since(last.sentAt) >= e.timings.LeaseDuration
	default:
		return e.version != last.election.version
	}
}

func (m *monitor) startCheck(ctx context.Context, lease store.Store, e electionState) {
	if last := m.last; last == nil {
		m.compared = e.version
	} else if last.landed.Load() {
		// While the election's own watch delivers, watching is allowed after all.
		m.watchForbidden = (last.isRead || apierrors.IsForbidden(last.err)) && e.version == last.election.version
	}
	if m.last == nil || !serverFailed(m.last.err) {
		m.answersBefore = e.answers
	}
	next := &check{isRead: m.watchForbidden, sentAt: time.Now(), election: e}
	m.last = next

	ctx, cancel := context.WithCancelCause(ctx)
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		landed := info.Conn == m.conn.socket
		if next.landed.Store(landed); !landed {
			cancel(errWrongConnection)
		}
	}})
	m.checker.goroutines.Go(func() {
		defer next.ended.Store(true)
		defer cancel(nil)
		if next.isRead {
			_, next.err = lease.Do(ctx, &election.Request{Verb: election.Read})
		} else {
			next.err = lease.Watch(ctx, func(r election.Record) { next.version.Store(&r.Version) })
		}
	})
}

// broken is called once per tick, and reports whether the connection has been behind
// for too long.
func (m *monitor) broken(e electionState) bool {
	if m.behind(e) {
		m.lag += tick
	} else {
		m.lag = 0
	}
	doublings := min(max(0, m.replacements-quickReplacements+1), maxDoublings)
	return m.lag > maxLag(e.timings)<<doublings
}

// behind reports whether the election's connection has shown something that this one
// has not.
func (m *monitor) behind(e electionState) bool {
	// Only a version that arrives while the connection is being checked is awaited. An
	// older one may never show up, as after a deletion or a restore of etcd.
	if m.awaited == "" && e.version != m.compared {
		m.awaited = e.version
	}
	m.compared = e.version

	last := m.last
	ended := last.ended.Load()
	if !last.landed.Load() || ended && !serverFailed(last.err) {
		// There is no evidence against the connection. It may even be closed already.
		if ended && last.isRead && last.err == nil {
			m.confirmHealthy()
		}
		m.awaited = ""
		return false
	}
	if last.isRead {
		return e.answers != m.answersBefore
	}
	if m.awaited == "" {
		return false
	}
	if shown := last.version.Load(); shown != nil {
		// Versions that cannot be ordered get the benefit of the doubt.
		if order, err := resourceversion.CompareResourceVersion(*shown, m.awaited); order >= 0 || err != nil {
			m.awaited = ""
			m.confirmHealthy()
			return false
		}
	}
	return true
}

// serverFailed reports whether the server answered that it cannot serve a request. A
// watch cache that has lost etcd answers 429 with a Status. Priority and fairness answers
// 429 in plain text, and that server is only busy.
func serverFailed(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	cacheNotReady := apierrors.IsTooManyRequests(err) && !apierrors.IsUnexpectedServerError(err)
	return ok && status.Status().Code >= http.StatusInternalServerError || cacheNotReady
}

// confirmHealthy ends the backoff, if this connection came from a replacement.
func (m *monitor) confirmHealthy() {
	if m.replacements > 0 {
		m.checker.mu.Lock()
		defer m.checker.mu.Unlock()
		m.replacements, m.checker.replacements = 0, 0
	}
}

func (m *monitor) replace(e electionState) {
	c := m.checker
	c.mu.Lock()
	c.replacements = m.replacements + 1
	c.mu.Unlock()

	c.config.Replaced()
	e.logger.Info("Warning: replacing a data connection, because it has fallen behind the election's connection: one API server may be broken",
		"server", m.conn.socket.RemoteAddr().String(), "behind", m.lag)
	// Close the socket under TLS, because a TLS close first tries to write to the server.
	_ = m.conn.socket.NetConn().Close()

	c.mu.Lock()
	defer c.mu.Unlock()
	c.forget(m.conn)
}
