package catchup

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	utilnet "k8s.io/apimachinery/pkg/util/net"
)

// reportInterval is how often a list that keeps failing is returned to the
// reflector, so that the informer's error handler hears of it. It is just over the
// two minutes after which the reflector resets its backoff.
const reportInterval = 2*time.Minute + 5*time.Second

// maxStreamingRetries is how often a streaming list is retried before a plain one.
const maxStreamingRetries = 2

// A requestKind says what a reflector's request is for.
type requestKind int

const (
	plainList     requestKind = iota
	nextPage                  // of a plain list
	streamingList             // a watch that begins with every object
	resumedWatch              // a watch that continues from a version
)

func kindOf(req *http.Request) requestKind {
	switch query := req.URL.Query(); {
	case query.Get("sendInitialEvents") == "true":
		return streamingList
	case query.Has("watch"):
		return resumedWatch
	case query.Has("continue"):
		return nextPage
	}
	return plainList
}

func (k requestKind) isWatch() bool    { return k == streamingList || k == resumedWatch }
func (k requestKind) startsList() bool { return k == streamingList || k == plainList }

// A stream is the sequence of requests that one informer's reflector makes. The
// reflector makes one at a time.
//
// The stream retries failed requests itself. The reflector would back off for up to
// a minute, would ignore its context while it did, and would do so separately for
// each informer.
type stream struct {
	informer *Informer
	hurry    chan struct{}
	problem  problem

	mu       sync.Mutex
	endpoint *listEndpoint // nil until a request has passed the tap
	conn     net.Conn      // used by the latest request
	watch    *openWatch    // nil between watches
	// hasListed is set once a plain list has succeeded.
	hasListed bool
	// reportedAt is when a failed list was last returned to the reflector.
	reportedAt time.Time

	// previous is the last watch, if the latest request was one.
	previous *openWatch

	// breaks counts the failures during which etcd may have been restored. The
	// store is known to be right about the first verifiedBreaks of them.
	breaks, verifiedBreaks int

	rebuild rebuildState
}

// A rebuildState says how far the latest rebuild of a store has come.
type rebuildState int

const (
	neverRebuilt rebuildState = iota
	// relistRequested: the reflector's watches are refused until it lists again.
	relistRequested
	// relisting: the store's version has been cleared, and the list will set it.
	relisting
	rebuilt
)

func (s *stream) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *stream) roundTrip(req *http.Request, e *listEndpoint) (*http.Response, error) {
	ctx, kind := req.Context(), kindOf(req)
	var previous *openWatch
	s.locked(func() { s.endpoint, previous, s.previous = e, s.previous, nil })

	if kind == streamingList && previous.failedToList(s.informer.LastSyncResourceVersion()) {
		// The reflector repeats a streaming list that ends in an error event, and
		// tells nobody. A plain list fails with a status that we can report.
		return usePlainList(req), nil
	}

	r := newRetry(s.hurry)
	r.firstFailure = s.problem.get().failingSince
	for failures := 0; ; failures++ {
		if kind == resumedWatch && s.mustRelist() {
			return statusResponse(req, apierrors.NewResourceExpired("the cache is being rebuilt")), nil
		}
		var resp *http.Response
		err := e.server.try(ctx, e.resourcePath(), r, func() (err error) {
			resp, err = s.send(req, e, kind, previous) //nolint:bodyclose // the reflector closes it, or readAnswer has
			return err
		})
		switch {
		case err == nil:
			s.problem.clear()
			return resp, nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, errRestart):
			r = newRetry(s.hurry)
		case s.failed(kind, err):
			return resp, nil
		case kind == streamingList && failures >= maxStreamingRetries && answerOf(err).code != http.StatusTooManyRequests && !utilnet.IsConnectionRefused(err):
			return usePlainList(req), nil // as the reflector would: a proxy may fail only watches
		}
	}
}

// usePlainList answers a streaming list as a server without that feature would.
func usePlainList(req *http.Request) *http.Response {
	return statusResponse(req, apierrors.NewBadRequest("streaming lists are failing"))
}

// send makes one attempt. If the server answers with a failure, it returns both
// the response and an error.
func (s *stream) send(req *http.Request, e *listEndpoint, kind requestKind, previous *openWatch) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(passThrough(req.Context()))
	req = req.Clone(traceConn(ctx, func(conn net.Conn) { s.locked(func() { s.conn = conn }) }))
	if kind != resumedWatch {
		s.prepareList(req, kind)
	}
	var w *openWatch
	var breaks int
	s.locked(func() {
		if breaks = s.breaks; kind.isWatch() {
			w = newOpenWatch(s, e.server, req, cancel, previous)
			if s.watch = w; s.rebuild == relistRequested {
				cancel(errRestart) // a rebuild was requested while this watch waited its turn
			}
		}
	})

	timeout := time.AfterFunc(answerTimeout, func() { cancel(errNoAnswer) })
	resp, err := e.transport.RoundTrip(req)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = readAnswer(resp)
	}
	timeout.Stop()
	if err = causeOr(ctx, err); err != nil {
		cancel(nil)
		s.locked(func() { s.watch = nil })
		return resp, err
	}

	s.locked(func() {
		s.previous, s.hasListed = w, s.hasListed || kind == plainList
		if kind.startsList() {
			s.verifiedBreaks = breaks // the reflector lists until it has replaced its store
		}
	})
	if kind.isWatch() {
		resp.Body = w.opened(ctx, resp.Body, s.informer.LastSyncResourceVersion())
	} else {
		resp.Body = cancelOnClose{resp.Body, cancel}
	}
	return resp, nil
}

// prepareList begins a rebuild if one has been requested, and turns req into a
// consistent read if the store's next contents have to be current.
func (s *stream) prepareList(req *http.Request, kind requestKind) {
	i := s.informer
	if kind.startsList() && s.mustRelist() {
		next := relisting
		if !i.clearStoreVersion(req.Context()) {
			next = rebuilt // there is no version to wait for
		}
		s.locked(func() { s.rebuild = next })
	}

	var consistent bool
	s.locked(func() {
		consistent = s.rebuild != neverRebuilt && i.storeVersion() == "" || i.startsCurrent && !i.HasSynced()
	})
	if !consistent {
		return
	}
	// The limit stays as it is. After an expired continue token the pager asks for
	// everything at once, and would take a first page for the whole collection.
	query := req.URL.Query()
	query.Del("resourceVersion")
	if !kind.isWatch() {
		query.Del("resourceVersionMatch")
	}
	req.URL.RawQuery = query.Encode()
}

// failed records a failed attempt, and reports whether the reflector should get the
// response. If not, the stream tries again.
func (s *stream) failed(kind requestKind, err error) (tellReflector bool) {
	a := answerOf(err)
	switch {
	case a.code == http.StatusGone, a.versionTooLarge,
		kind == streamingList && (a.code == http.StatusBadRequest || a.code == http.StatusUnprocessableEntity):
		return true // the reflector knows another way to ask
	case !a.isThrottling():
		s.broke()
	}
	s.problem.set(err)

	switch a.code {
	case 0, http.StatusTooManyRequests, http.StatusBadGateway, http.StatusServiceUnavailable:
		return false
	case http.StatusUnauthorized:
		return true // only a new request gets new credentials
	}
	// After a failed watch, the reflector falls back to a plain list.
	s.locked(func() {
		if tellReflector = kind != plainList || time.Since(s.reportedAt) > reportInterval; tellReflector && kind == plainList {
			s.reportedAt = time.Now()
		}
	})
	return tellReflector
}

func (s *stream) broke() { s.locked(func() { s.breaks++ }) }

// unverifiedBreaks returns the count of breaks, and whether any of them came after
// the store was last verified.
func (s *stream) unverifiedBreaks() (breaks int, unverified bool) {
	s.locked(func() { breaks, unverified = s.breaks, s.breaks > s.verifiedBreaks })
	return breaks, unverified
}

func (s *stream) verified(breaks int) {
	s.locked(func() { s.verifiedBreaks = max(s.verifiedBreaks, breaks) })
}

func (s *stream) mustRelist() (must bool) {
	s.locked(func() { must = s.rebuild == relistRequested })
	return must
}

func (s *stream) currentEndpoint() (e *listEndpoint) {
	s.locked(func() { e = s.endpoint })
	return e
}

func (s *stream) currentConn() (conn net.Conn) {
	s.locked(func() { conn = s.conn })
	return conn
}

func (s *stream) isWatching() (watching bool) {
	s.locked(func() { watching = s.watch != nil })
	return watching
}

// silentFor is how long the watch has received nothing. It is zero while there is
// no watch: the reflector is then listing, or backing off, and no repair would help.
func (s *stream) silentFor() (silence time.Duration) {
	s.locked(func() {
		if s.watch != nil {
			silence = s.watch.silentFor()
		}
	})
	return silence
}

// untilOverdue is [openWatch.untilOverdue], or zero while there is no watch.
func (s *stream) untilOverdue() (wait time.Duration) {
	s.locked(func() {
		if s.watch != nil {
			wait = s.watch.untilOverdue()
		}
	})
	return wait
}

// restartWatch ends the watch. The reflector then opens another, from the same version.
func (s *stream) restartWatch() {
	s.locked(func() {
		if w := s.watch; w != nil {
			time.AfterFunc(minWatchAge-time.Since(w.sentAt), func() { w.cancel(errRestart) })
		}
	})
}

// requestRelist makes the reflector replace its store with a consistent list.
func (s *stream) requestRelist() {
	s.locked(func() {
		if s.rebuild = relistRequested; s.watch != nil {
			s.watch.cancel(errRestart)
		}
	})
	s.retryNow()
}

// isRebuilding reports whether the store has yet to be replaced after requestRelist.
func (s *stream) isRebuilding() (is bool) {
	s.locked(func() {
		if s.rebuild == relisting && s.informer.storeVersion() != "" {
			s.rebuild = rebuilt
		}
		is = s.rebuild == relistRequested || s.rebuild == relisting
	})
	return is
}

// retryNow sends a request that is waiting for its retry, if there is one.
func (s *stream) retryNow() {
	select {
	case s.hurry <- struct{}{}:
	default:
	}
}
