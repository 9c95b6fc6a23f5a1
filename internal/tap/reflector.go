package tap

import (
	"context"
	"errors"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	utilnet "k8s.io/apimachinery/pkg/util/net"
)

const (
	// tellAfter is how long the tap retries a failure that may pass, before the reflector
	// hears of it. Once it has heard, it lists again, which a brief failure is not worth.
	tellAfter = 3 * time.Second
	// clientRetries is how often client-go itself repeats a request that gets a Retry-After.
	clientRetries = 10
	// tellInterval is how often the reflector hears that the failures go on. It is just
	// over the two minutes after which a reflector resets its backoff.
	tellInterval = 2*time.Minute + 5*time.Second

	// holdLimit is how long a standby's list of a resource that cannot be watched is kept
	// back. It is the longest that the reflector would sleep between two such lists.
	holdLimit = time.Minute
)

// These are answers in the server's place, with which the tap steers a reflector.
var (
	// A watch that gets errOtherVersion is followed by a list. A list that gets it is
	// followed at once by a consistent one, in pages.
	errOtherVersion = apierrors.NewResourceExpired("the cache is being rebuilt")
	// A streaming list that gets errPlainList is followed at once by a plain one.
	errPlainList = apierrors.NewBadRequest("a plain list is needed")
)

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

// versionOf returns the version that req names. It is empty for "any" and for "the latest".
func versionOf(req *http.Request) string {
	if version := req.URL.Query().Get("resourceVersion"); version != "0" {
		return version
	}
	return ""
}

// roundTrip returns once the server has accepted req, or the reflector is to hear why not.
func (s *Stream) roundTrip(req *http.Request, e *endpoint) (*http.Response, error) {
	ctx, kind := req.Context(), kindOf(req)
	s.endpoint.Store(e)
	select {
	case <-s.hurry: // it was meant for an earlier request
	default:
	}
	if kind == plainList {
		s.holdForWin(ctx)
	}

	for {
		if steered := s.steer(req, kind); steered != nil {
			return respondWith(req, steered), nil
		}
		// The wait for a retry ends early if it is time to tell the reflector.
		failures, tellAt := s.nextTelling(kind)
		waiting, stop := ctx, func() {}
		if !tellAt.IsZero() {
			waiting, stop = context.WithDeadline(ctx, tellAt)
		}
		var x *exchange
		var resp *http.Response
		err := e.try(waiting, &failures, s.hurry, func() (err error) {
			x = s.newExchange(req, e)
			resp, err = x.send() //nolint:bodyclose // the reflector closes it, or readAnswer has
			return err
		})
		stop()

		switch {
		case err == nil:
			s.accepted(x)
			return resp, nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case x == nil:
			s.locked(func() { s.toldAt = time.Now() })
			return respondWith(req, failures.err), nil
		case errors.Is(err, errRestart):
			// The tap itself has ended the attempt, which is no failure.
		case s.failed(x, failures):
			return respondWith(req, err), nil
		}
	}
}

// holdForWin keeps back a standby's list of a resource that cannot be watched. Such a
// store changes only by lists, and between them the reflector sleeps where nothing can
// wake it. Here a win can.
func (s *Stream) holdForWin(ctx context.Context) {
	var holding bool
	isStandby := s.Epoch().Term == 0
	s.locked(func() {
		holding = s.cannotWatch && s.relist == nil && isStandby
		s.holding = holding
	})
	if !holding {
		return
	}
	select {
	case <-s.hurry:
	case <-time.After(holdLimit):
	case <-ctx.Done():
	}
	s.locked(func() { s.holding = false })
}

// steer returns the answer that makes the reflector send another request instead of req,
// or nil if req is to be sent. It also takes a Relist through its steps.
func (s *Stream) steer(req *http.Request, kind requestKind) error {
	version := versionOf(req)
	s.mu.Lock()
	s.hasVersion = s.hasVersion || version != ""
	relist, begun := s.relist, s.relist != nil && s.relist.begun
	// A reflector repeats a streaming list that ends in an error event, and tells nobody.
	// A plain list fails with a status. A proxy may also fail only watches.
	isRepeat := s.previous != nil && s.previous.kind == streamingList && versionOf(s.previous.req) == version
	needsPlainList := relist != nil || s.cannotWatch || isRepeat || s.failures.count > 0 && !isRetriedInSilence(kind, s.failures.err)
	if relist != nil && kind == plainList {
		relist.begun = true
	} else if begun && kind == resumedWatch {
		s.relist = nil
	}
	s.mu.Unlock()

	switch {
	case kind == streamingList && needsPlainList:
		return errPlainList
	case relist == nil:
	case kind == resumedWatch && !begun:
		return errOtherVersion
	case kind == resumedWatch:
		relist.Arrived(version)
	case kind == plainList:
		if !begun {
			relist.Begins()
		}
		if version != "" {
			return errOtherVersion
		}
	}
	return nil
}

// isRetriedInSilence reports whether a reflector without the tap would try again after
// this failure, with no new list and no call of its error handler.
func isRetriedInSilence(kind requestKind, err error) bool {
	isBusyOrDown := AnswerOf(err).Code == http.StatusTooManyRequests || utilnet.IsConnectionRefused(err)
	isCut := utilnet.IsProbableEOF(err) || utilnet.IsTimeout(err) || errors.Is(err, errNoAnswer)
	return kind.isWatch() && isBusyOrDown || kind == resumedWatch && isCut
}

// nextTelling returns the failures so far, and when the reflector is to hear of them.
// That time is zero if it is not to.
func (s *Stream) nextTelling(kind requestKind) (streak, time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch f := s.failures; {
	case f.count == 0 || isRetriedInSilence(kind, f.err):
		return f, time.Time{}
	case !s.toldAt.IsZero():
		return f, s.toldAt.Add(tellInterval)
	default:
		return f, f.first.Add(max(tellAfter, clientRetries*AnswerOf(f.err).retryAfter))
	}
}

// accepted records that the server has accepted a request.
func (s *Stream) accepted(x *exchange) {
	s.mu.Lock()
	if x.kind.startsList() && s.firstList == nil {
		s.firstList = &x.epoch
	}
	s.failures, s.toldAt, s.watchFails = streak{}, time.Time{}, false
	s.cannotWatch = s.cannotWatch && !x.kind.isWatch()
	isHealthy := !s.cannotWatch
	s.mu.Unlock()

	if isHealthy {
		s.problem.clear()
	}
	switch {
	case x.kind == plainList:
		s.hasListed.Store(true)
	case x.kind == resumedWatch && (x.followsOutage() || s.mayBeRestored.Load()):
		s.mayBeRestored.Store(true)
		go s.checkForRestore(x.ctx, x.endpoint, versionOf(x.req))
	}
}

// failed records a failed attempt, and reports whether the reflector is to hear of it now.
// failures ends with that attempt.
func (s *Stream) failed(x *exchange, failures streak) (tell bool) {
	a := AnswerOf(failures.err)
	isUnsupported := a.Code == http.StatusBadRequest || a.Code == http.StatusUnprocessableEntity
	if a.isAboutVersion() || x.kind == streamingList && isUnsupported {
		return true // this is no fault, and the reflector knows another way to ask
	}
	s.problem.set(s, failures)
	isWatchRefused := x.kind.isWatch() && (a.Code == http.StatusForbidden || a.Code == http.StatusMethodNotAllowed)
	if a.isRefusal() && !isWatchRefused {
		s.Doubt() // the store is frozen, while the objects may go on changing
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.watchFails = x.kind == resumedWatch
	// A server that has just started refuses everything for a moment. A watch that is
	// refused straight after a list is another matter.
	s.cannotWatch = isWatchRefused && x.kind == resumedWatch && x.follows != nil && !x.follows.kind.isWatch()
	if !isWatchRefused { // which says nothing about the list that comes next
		s.failures = failures
	}
	switch {
	case isWatchRefused, a.Code == http.StatusUnauthorized: // only a new request gets new credentials
		return true
	case x.kind != streamingList && !a.mayPass() && s.toldAt.IsZero():
		// Waiting will not help. A streaming list is first tried again as a plain one.
		s.toldAt = time.Now()
		return true
	}
	return false
}
