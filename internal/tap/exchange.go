package tap

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strconv"
	"time"

	"k8s.io/klog/v2"
)

const (
	// silenceLimit is clearly more than the minute between the server's bookmarks.
	silenceLimit = 80 * time.Second
	// silenceRecheck is how often a silent watch asks for its turn to be reopened.
	silenceRecheck = 5 * time.Second
	// reopenTime is ample for a healthy server to accept a watch, and to send what that
	// watch has missed. No restore of etcd is that quick.
	reopenTime = time.Second
	// minWatchAge keeps a reflector from taking the end of its watch for an error, which
	// it does within the first second.
	minWatchAge = 1100 * time.Millisecond
)

// The tap ends a watch with one of these, which the reflector sees as a normal end.
var (
	errRestart = errors.New("the watch was ended in order to repair the cache")
	errSilent  = errors.New("the watch was ended because it was silent")
)

// An exchange is one attempt at a reflector's request. It stands in for the body of the
// response, so that it can notice silence and end a watch.
type exchange struct {
	stream   *Stream
	endpoint *endpoint
	req      *http.Request
	kind     requestKind
	ctx      context.Context
	cancel   context.CancelCauseFunc
	sentAt   time.Time
	epoch    Epoch
	// follows describes the last request before this one that the server accepted, if any.
	follows *ending

	body io.ReadCloser

	// The stream's mutex guards these.
	socket   net.Conn
	silence  *time.Timer
	closedAt time.Time
}

// An ending is how an exchange came to its end.
type ending struct {
	kind      requestKind
	at        time.Time
	wasSilent bool
}

func (s *Stream) newExchange(req *http.Request, e *endpoint) *exchange {
	x := &exchange{stream: s, endpoint: e, kind: kindOf(req), sentAt: time.Now(), epoch: s.Epoch()}
	x.ctx, x.cancel = context.WithCancelCause(passThrough(req.Context()))
	trace := &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { s.locked(func() { x.socket = info.Conn }) }}
	x.req = req.Clone(httptrace.WithClientTrace(x.ctx, trace))

	s.mu.Lock()
	defer s.mu.Unlock()
	s.current, s.watchFails = x, s.watchFails && x.kind == resumedWatch
	if !s.watchFails {
		s.heardAt = x.sentAt
	}
	if p := s.previous; p != nil {
		x.follows = &ending{p.kind, p.closedAt, errors.Is(context.Cause(p.ctx), errSilent)}
	}
	if s.relist != nil && x.kind.isWatch() {
		x.cancel(errRestart) // the Relist began while this watch was waiting for its turn
	}
	// A first list asks for any version, and the informer may be read as soon as it has
	// synced. The limit stays as it is: after an expired continue token the pager asks for
	// everything at once, and would take a first page for the whole collection.
	if query := x.req.URL.Query(); x.kind == plainList && (!s.hasVersion || s.relist != nil) {
		query.Del("resourceVersion")
		query.Del("resourceVersionMatch")
		x.req.URL.RawQuery = query.Encode()
	}
	return x
}

// send makes the attempt. If the server answers with a failure, it returns both the
// response and an error.
func (x *exchange) send() (*http.Response, error) {
	s := x.stream
	timeout := time.AfterFunc(answerTimeout, func() { x.cancel(errNoAnswer) })
	resp, err := x.endpoint.transport.RoundTrip(x.req)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = readAnswer(resp)
	}
	timeout.Stop()
	if err = causeOr(x.ctx, err); err != nil {
		x.end()
		return resp, err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.previous, s.heardAt = x, time.Now()
	if x.body, resp.Body = resp.Body, x; x.kind.isWatch() {
		x.silence = time.AfterFunc(silenceLimit, x.checkSilence)
	}
	return resp, nil
}

// followsOutage reports whether etcd may have been restored since the last watch. One that
// is cut, and reopened at once, leaves no time for that.
func (x *exchange) followsOutage() bool {
	return x.follows != nil && x.follows.kind.isWatch() && (x.follows.wasSilent || time.Since(x.follows.at) > reopenTime)
}

func (x *exchange) Read(p []byte) (int, error) {
	n, err := x.body.Read(p)
	if n > 0 {
		x.stream.locked(func() { x.stream.heardAt = time.Now() })
		if x.follows != nil && x.follows.wasSilent && time.Since(x.sentAt) < reopenTime {
			x.endpoint.server.foundStalledWatch()
		}
	}
	if cause := causeOr(x.ctx, err); errors.Is(cause, errRestart) || errors.Is(cause, errSilent) {
		return n, io.EOF
	}
	return n, err
}

func (x *exchange) Close() error {
	x.end()
	return x.body.Close()
}

func (x *exchange) end() {
	x.cancel(nil)
	s := x.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	if x.closedAt = time.Now(); s.current == x {
		s.current = nil
	}
	if x.silence != nil {
		x.silence.Stop()
	}
}

// checkSilence reopens a watch that has had neither an event nor a bookmark for too long.
func (x *exchange) checkSilence() {
	s := x.stream
	s.mu.Lock()
	silentFor := time.Since(s.heardAt)
	if x.ctx.Err() == nil {
		x.silence.Reset(max(silenceLimit-silentFor, silenceRecheck))
	}
	s.mu.Unlock()
	if silentFor < silenceLimit || s.ctx.Load() == nil { // a stray is only looked at
		return
	}

	// A watch that the server should have ended by now needs no turn: it is surely dead.
	seconds, err := strconv.Atoi(x.req.URL.Query().Get("timeoutSeconds"))
	isOverdue := err == nil && time.Since(x.sentAt) > time.Duration(seconds)*time.Second+silenceRecheck
	if isOverdue || x.endpoint.server.mayReopen() {
		x.cancel(errSilent)
		klog.FromContext(s.context()).V(2).Info("Reopening a silent watch", "resource", x.endpoint.String(), "silentFor", silentFor)
	}
}
