package lease

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/store"
)

var (
	errConflict    = apierrors.NewConflict(schema.GroupResource{}, "lock", errors.New("modified"))
	errExists      = apierrors.NewAlreadyExists(schema.GroupResource{}, "lock")
	errForbidden   = apierrors.NewForbidden(schema.GroupResource{}, "lock", errors.New("no such verb"))
	errThrottled   = apierrors.NewTooManyRequests("throttled", 1)
	errUnavailable = apierrors.NewServiceUnavailable("unavailable")
	errRefused     = &net.OpError{Op: "dial", Err: errors.New("connection refused")}
	errReset       = &net.OpError{Op: "read", Err: errors.New("connection reset")}
)

// A simLock is a lock as the API server keeps it. The world's mutex guards it.
type simLock struct {
	name    string
	forLife bool
	election.Record
	history []storedRecord
	changed chan struct{}

	// claimed is the last claim that a candidate wrote, whatever was done to the
	// lock by hand since.
	claimed   election.Claim
	claimedAt time.Time
	// deadline fires when that claim can no longer justify a write.
	deadline *time.Timer
}

type storedRecord struct {
	election.Record
	at time.Time
}

func (l *simLock) store(r election.Record) {
	r.Version = strconv.Itoa(len(l.history) + 1)
	if r.Exists && !l.Exists {
		r.UID = types.UID("uid" + r.Version)
	}
	l.Record, l.history = r, append(l.history, storedRecord{r, time.Now()})
	close(l.changed)
	l.changed = make(chan struct{})
}

// apply carries out req, with the API server's rules for conflicts.
func (l *simLock) apply(req *election.Request, note election.Note) (election.Record, error) {
	switch {
	case req.Verb == election.Read:
	case l.Exists && !req.Base.Exists:
		return election.Record{}, errExists
	case l.Key() != req.Base.Key():
		return election.Record{}, errConflict
	case l.forLife && req.Verb == election.Release:
		l.store(election.Record{})
	case req.Verb == election.Invalidate:
		l.store(l.Record)
	default:
		l.store(election.Record{Claim: req.Claim, Note: note, Exists: true, UID: l.UID})
	}
	if !l.Exists {
		return election.Record{}, nil
	}
	return l.Record, nil
}

// noteAfter is the note that a write leaves on the lock.
func (s simStore) noteAfter(req *election.Request) election.Note {
	if s.ignoresNotes {
		return s.lock.Note
	}
	return req.Note
}

// A fate is what the network does with one request. The zero fate delivers it.
type fate struct {
	there, back time.Duration
	// dropped requests never arrive, and unanswered ones do.
	dropped, unanswered bool
	// err, if set, is what the sender gets at once in place of silence.
	err error
}

func (f fate) String() string {
	switch {
	case f.dropped:
		return fmt.Sprintf("dropped, error %v", f.err)
	case f.unanswered:
		return fmt.Sprintf("%v there, answer lost, error %v", f.there.Round(hop), f.err)
	}
	return fmt.Sprintf("%v there, %v back", f.there.Round(hop), f.back.Round(hop))
}

// A watchFate is what the network does with one watch.
type watchFate struct {
	err error
	lag time.Duration
	// After lasts, if it is set, the watch ends or falls silent.
	lasts  time.Duration
	silent bool
}

// A simStore is one process's connection to a simLock.
type simStore struct {
	*process
	lock *simLock
	// number counts the process's connections from 1.
	number int
}

// broken reports whether the connection has failed for good. The caller must hold the
// world's mutex.
func (s simStore) broken() bool { return s.number <= s.brokenConnections }

func (p *process) connect(context.Context) (*store.Connection, error) {
	conn := &store.Connection{
		PostEvent: func(context.Context, *corev1.Event) error { return nil },
		MayUpdateLease: func(context.Context) (allowed bool, err error) {
			p.world.locked(func() {
				p.world.requests[p.name+" review"]++
				allowed, err = !p.mayNotUpdate, p.reviewErr
			})
			return allowed, err
		},
	}
	var number int
	p.world.locked(func() {
		p.connections++
		number = p.connections
	})
	for _, l := range p.locks {
		conn.Stores = append(conn.Stores, simStore{p, l, number})
	}
	conn.Pods = simPods{simStore{p, &simLock{name: "Pod"}, number}}
	return conn, nil
}

func (s simStore) Do(ctx context.Context, req *election.Request) (election.Record, error) {
	w := s.world
	w.mu.Lock()
	f := w.fate(s, req)
	if s.broken() {
		f = s.brokenFate
	}
	if s.dead {
		f = fate{dropped: true, err: errRefused}
	}
	w.requests[s.name+" "+string(req.Verb)]++
	if !f.dropped && req.Verb != election.Read && !req.Base.Exists {
		w.createsUntil = latest(w.createsUntil, time.Now().Add(f.there))
		// Nothing can stop a late create of a lock that is free when it is missing.
		if s.lock.forLife && (f.unanswered || f.there >= w.HedgeDelay()) {
			w.lost[req.Sender] = true
		}
	}
	w.mu.Unlock()

	type answer struct {
		election.Record
		err error
	}
	answers := make(chan answer, 1)
	if !f.dropped {
		// A request that is on its way outlives its sender.
		w.goroutines.Go(func() {
			time.Sleep(f.there)
			r, err := s.arrive(req, f)
			time.Sleep(f.back)
			answers <- answer{r, err}
		})
	}
	if f.dropped || f.unanswered {
		if f.err != nil {
			return election.Record{}, f.err
		}
		<-ctx.Done()
		return election.Record{}, ctx.Err()
	}
	select {
	case a := <-answers:
		return a.Record, a.err
	case <-ctx.Done():
		return election.Record{}, ctx.Err()
	}
}

func (s simStore) arrive(req *election.Request, f fate) (election.Record, error) {
	w, l := s.world, s.lock
	w.mu.Lock()
	defer w.mu.Unlock()
	// A late create of a for-life lock succeeds if another term has taken and deleted the
	// lock since it was sent. Its sender cannot prevent that, so it may leave the lock behind.
	if s.exitedCleanly && l.forLife && req.Verb == election.Acquire && !req.Base.Exists && l.claimedAt.After(req.SentAt) && l.claimed.Holder == "" {
		w.lost[req.Sender] = true
	}
	r, err := l.apply(req, s.noteAfter(req))
	if req.Verb == election.Read && r.Key() == req.Base.Key() && f.back <= 2*hop {
		return r, err // leave routine reads out of the transcript
	}
	w.say(func() string {
		outcome := fmt.Sprintf("version %q, holder %q", r.Version, r.Holder)
		if err != nil {
			outcome = "conflict"
		}
		return fmt.Sprintf("%s: %s %s on %q (%v): %s", s.name, req.Verb, l.name, req.Base.Version, f, outcome)
	})
	if err == nil && req.Verb != election.Read && req.Verb != election.Invalidate {
		w.checkClaim(s, req)
		w.checkDeadline(l, req.Claim.Holder)
		l.claimed, l.claimedAt, w.longestClaim = req.Claim, time.Now(), max(w.longestClaim, req.Claim.Duration)
	}
	return r, err
}

func (s simStore) Watch(ctx context.Context, deliver func(election.Record)) error {
	w, l := s.world, s.lock
	w.mu.Lock()
	f, next := w.watchFate(s), len(l.history)
	w.requests[s.name+" watch"]++
	if l.Exists {
		next--
	}
	w.mu.Unlock()
	return s.stream(ctx, f, func() (at time.Time, send func(), changed <-chan struct{}) {
		if next == len(l.history) {
			return at, nil, l.changed
		}
		stored := l.history[next]
		next++
		return stored.at, func() { deliver(stored.Record) }, nil
	})
}

// stream runs a watch that has the fate f. It calls next under the world's mutex, to get
// either the next event with the time when it happened, or a channel to wait on.
func (s simStore) stream(ctx context.Context, f watchFate, next func() (at time.Time, send func(), changed <-chan struct{})) error {
	if f.err != nil {
		return f.err
	}
	began, stream := time.Now(), ctx
	if f.lasts > 0 {
		var cancel context.CancelFunc
		stream, cancel = context.WithTimeout(ctx, f.lasts)
		defer cancel()
	}
	for stream.Err() == nil {
		s.world.mu.Lock()
		at, send, changed := next()
		broken := s.broken()
		s.world.mu.Unlock()
		switch {
		case broken:
			<-ctx.Done()
		case send == nil:
			select {
			case <-changed:
			case <-stream.Done():
			}
		case sleep.For(stream, time.Until(latest(began, at).Add(f.lag))):
			send()
		}
	}
	if f.silent {
		<-ctx.Done()
	}
	return nil
}

func earliest(times ...time.Time) time.Time { return slices.MinFunc(times, time.Time.Compare) }
func latest(times ...time.Time) time.Time   { return slices.MaxFunc(times, time.Time.Compare) }
