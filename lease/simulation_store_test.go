package lease

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/sleep"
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
	record
	history []storedRecord
	changed chan struct{}

	// claimed is the last claim that a candidate wrote, whatever was done to the
	// lock by hand since.
	claimed   claim
	claimedAt time.Time
	// deadline fires when that claim can no longer justify a write.
	deadline *time.Timer
}

type storedRecord struct {
	record
	at time.Time
}

func (l *simLock) store(r record) {
	r.version = strconv.Itoa(len(l.history) + 1)
	if r.exists && !l.exists {
		r.uid = types.UID("uid" + r.version)
	}
	l.record, l.history = r, append(l.history, storedRecord{r, time.Now()})
	close(l.changed)
	l.changed = make(chan struct{})
}

// apply has the API server's rules for conflicts.
func (l *simLock) apply(req *request) (record, error) {
	switch {
	case req.verb == verbRead:
	case l.exists && !req.base.exists:
		return record{}, errExists
	case l.key() != req.base.key():
		return record{}, errConflict
	case l.forLife && req.verb == verbRelease:
		l.store(record{})
	default:
		l.store(record{claim: req.written(), exists: true, uid: l.uid})
	}
	if !l.exists {
		return record{}, nil
	}
	return l.record, nil
}

// written is the claim that a write leaves on the lock.
func (r *request) written() claim {
	if r.verb == verbFence {
		return r.base.claim
	}
	return r.claim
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

// A simStore is one process's way to a simLock.
type simStore struct {
	*process
	lock *simLock
}

func (p *process) connect(context.Context) (*connection, error) {
	conn := &connection{postEvent: func(context.Context, *corev1.Event) error { return nil }}
	for _, l := range p.locks {
		conn.stores = append(conn.stores, simStore{p, l})
	}
	return conn, nil
}

func (s simStore) do(ctx context.Context, req *request) (record, error) {
	w := s.world
	w.mu.Lock()
	f := w.fate(s, req)
	if s.dead {
		f = fate{dropped: true, err: errRefused}
	}
	w.requests[s.name+" "+string(req.verb)]++
	if !f.dropped && req.verb != verbRead && !req.base.exists {
		w.createsUntil = latest(w.createsUntil, time.Now().Add(f.there))
		// Nothing can stop a late create of a lock that is free when it is missing.
		if s.lock.forLife && (f.unanswered || f.there >= w.patience()) {
			w.lost[req.by] = true
		}
	}
	w.mu.Unlock()

	type answer struct {
		record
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
			return record{}, f.err
		}
		<-ctx.Done()
		return record{}, ctx.Err()
	}
	select {
	case a := <-answers:
		return a.record, a.err
	case <-ctx.Done():
		return record{}, ctx.Err()
	}
}

func (s simStore) arrive(req *request, f fate) (record, error) {
	w, l := s.world, s.lock
	w.mu.Lock()
	defer w.mu.Unlock()
	r, err := l.apply(req)
	if req.verb == verbRead && r.key() == req.base.key() && f.back <= 2*hop {
		return r, err // no news, and in time
	}
	w.say(func() string {
		outcome := fmt.Sprintf("version %q, holder %q", r.version, r.holder)
		if err != nil {
			outcome = "conflict"
		}
		return fmt.Sprintf("%s: %s %s on %q (%v): %s", s.name, req.verb, l.name, req.base.version, f, outcome)
	})
	if err == nil && req.verb != verbRead && req.verb != verbFence {
		w.checkClaim(s, req)
		w.checkDeadline(l, req.claim.holder)
		l.claimed, l.claimedAt = req.claim, time.Now()
	}
	return r, err
}

func (s simStore) watch(ctx context.Context, deliver func(record)) error {
	w, l := s.world, s.lock
	w.mu.Lock()
	f, next := w.watchFate(s), len(l.history)
	w.requests[s.name+" watch"]++
	if l.exists {
		next--
	}
	w.mu.Unlock()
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
		w.mu.Lock()
		history, changed := l.history, l.changed
		w.mu.Unlock()
		for ; next < len(history) && sleep.For(stream, time.Until(latest(began, history[next].at).Add(f.lag))); next++ {
			deliver(history[next].record)
		}
		select {
		case <-changed:
		case <-stream.Done():
		}
	}
	if f.silent {
		<-ctx.Done()
	}
	return nil
}
