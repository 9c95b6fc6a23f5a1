package tap

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/conn"
	"github.com/stepdown/stepdown/internal/scope"
)

// A Stream is the sequence of requests that one informer's reflector makes, one at a
// time. This file has what others can ask of it, and reflector.go what the reflector gets.
type Stream struct {
	// ctx has the Runner's values, and ends when the informer is no longer followed.
	ctx atomic.Pointer[context.Context]
	// endpoint is nil until a request has passed the tap.
	endpoint atomic.Pointer[endpoint]
	doubts   atomic.Int64
	// hasListed is set once a plain list has succeeded.
	hasListed atomic.Bool
	// mayBeRestored is set from an outage until the server's version has been checked.
	mayBeRestored atomic.Bool

	hurry chan struct{}
	// problem is about the reflector's requests, and listProblem about the tap's own.
	problem, listProblem problem

	mu sync.Mutex
	// current is the request in flight, and previous the last one that the server accepted.
	current, previous *exchange
	// heardAt is when the server last sent anything but a failure, or began to owe an answer.
	heardAt time.Time
	// failures are those of the reflector's requests, and toldAt is when it was last told of them.
	failures streak
	toldAt   time.Time

	// hasVersion is set once the reflector has named a version, and so has had a whole list.
	hasVersion bool
	firstList  *Epoch
	relist     *Relist

	// watchFails is set from a failed watch until a watch is accepted, or a list is sent.
	// cannotWatch is set while the server allows lists, but no watches.
	watchFails, cannotWatch bool
	// holding is set while a list is kept back for the next win.
	holding bool
}

// An Epoch is a period for which one proof of a store holds. It ends with the term, and
// whenever there is a reason to doubt the store.
type Epoch struct {
	// Term is zero on a standby.
	Term   int
	doubts int64
}

// NewStream returns a Stream that has no reflector yet.
func NewStream() *Stream {
	s := &Stream{hurry: make(chan struct{}, 1)}
	s.problem.message, s.listProblem.message = "Warning: an informer's request failed, and will be retried", "Cannot list for catch-up"
	return s
}

// Attach returns the context under which the informer has to run. ctx must have the
// Runner's values. Call Close when it has ended.
func (s *Stream) Attach(ctx context.Context) context.Context {
	s.ctx.Store(&ctx)
	return context.WithValue(ctx, streamKey{}, s)
}

// Close withdraws the stream's problem from the Runner's status.
func (s *Stream) Close() { s.problem.clear() }

func (s *Stream) context() context.Context {
	if ctx := s.ctx.Load(); ctx != nil {
		return *ctx
	}
	return context.Background()
}

func (s *Stream) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// Collection returns what the informer lists, or false if the tap has seen no request.
func (s *Stream) Collection() (Collection, bool) {
	if e := s.endpoint.Load(); e != nil {
		return e.Collection, true
	}
	return Collection{}, false
}

// Epoch returns the present epoch. It takes no lock, since every read of a cache asks.
func (s *Stream) Epoch() Epoch { return Epoch{scope.From(s.context()).TermNumber(), s.doubts.Load()} }

// Doubt begins a new epoch.
func (s *Stream) Doubt() { s.doubts.Add(1) }

// FirstListedIn reports whether the informer's first list, which is always a consistent
// read, was sent in the given epoch.
func (s *Stream) FirstListedIn(epoch Epoch) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.firstList != nil && *s.firstList == epoch
}

// Problem returns the reason why requests for the informer are failing, or nil.
func (s *Stream) Problem() error { return cmp.Or(s.problem.get(), s.listProblem.get()) }

// An Activity says what a reflector is doing.
type Activity struct {
	// Listing is true from the start of a plain list until the next watch.
	Listing bool
	// SilentFor is how long a request, or a watch that keeps failing, has brought nothing.
	// It is zero while the reflector is asking for nothing.
	SilentFor time.Duration
	// CannotWatch is true if the server allows lists, but no watches. Holding is true if
	// the tap is then keeping a list back, so that a Relist would begin at once.
	CannotWatch, Holding bool
}

// Activity returns what the reflector is doing now.
func (s *Stream) Activity() Activity {
	s.mu.Lock()
	defer s.mu.Unlock()
	latest := cmp.Or(s.current, s.previous)
	a := Activity{Listing: latest != nil && !latest.kind.isWatch() && !s.watchFails, CannotWatch: s.cannotWatch, Holding: s.holding}
	// On a slow link, the answer may be queued behind some other response.
	isQueued := s.current != nil && s.current != s.previous && conn.IsDelivering(s.current.socket)
	if (s.current != nil || s.watchFails) && !isQueued {
		a.SilentFor = time.Since(s.heardAt)
	}
	return a
}

// Hurry lets a request go that is waiting for its retry.
func (s *Stream) Hurry() {
	select {
	case s.hurry <- struct{}{}:
	default:
	}
}

// RestartWatch ends the watch. The reflector then opens another, from the same version.
func (s *Stream) RestartWatch() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if x := s.current; x != nil && x.kind.isWatch() {
		time.AfterFunc(minWatchAge-time.Since(x.sentAt), func() { x.cancel(errRestart) })
	}
}

// A Relist makes a reflector replace its store with a consistent list. Its handlers get
// the usual events for whatever that changes. The reflector first sleeps for 0.8 to 1.6 s,
// and longer if it has just done so.
//
// The list is a plain one, because the tap cannot see where a streaming list ends. After a
// plain list, the reflector asks to watch from that list's version.
type Relist struct {
	// Reason is for the log.
	Reason error
	// Begins is called before the list is sent.
	Begins func()
	// Arrived is called with the version of the list, which the reflector has by then
	// queued for its store. It queues nothing more until Arrived returns.
	Arrived func(version string)

	begun bool
}

// Relist starts r, in the place of any that has not arrived yet.
func (s *Stream) Relist(r *Relist) { s.startRelist(r, true) }

func (s *Stream) relistUnlessPending(reason error) {
	s.startRelist(&Relist{Reason: reason, Begins: func() {}, Arrived: func(string) {}}, false)
}

func (s *Stream) startRelist(r *Relist, replace bool) {
	s.mu.Lock()
	isNew := s.relist == nil
	if isNew || replace {
		s.relist = r
		if s.current != nil && s.current.kind.isWatch() {
			s.current.cancel(errRestart)
		}
	}
	s.mu.Unlock()
	s.Hurry()
	if isNew {
		klog.FromContext(s.context()).Info("Rebuilding the cache", "resource", s.endpoint.Load().String(), "reason", r.Reason)
	}
}
