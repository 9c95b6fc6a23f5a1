package catchup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	// A list gets firstListTimeout to begin its answer, and twice as long after each
	// time that it does not. The server may itself wait 3 s for its watch cache.
	firstListTimeout = 4 * time.Second
	// listTimePerObject is added for a large collection.
	listTimePerObject = 100 * time.Microsecond

	// reconnectAfter is how long lists may fail, with no other request to the server
	// succeeding, before their connection is replaced.
	reconnectAfter = 2 * time.Second

	// refusalGrace is how long a 403 or 404 must last before we go on without the
	// resource. An API server that has just started gives both for a moment.
	refusalGrace = 3 * time.Second
)

// A check makes sure that one informer's store is current, and repairs it if it is
// not. It runs until it succeeds, is replaced, or the informer stops.
type check struct {
	informer *Informer
	round    *round
	began    time.Time
	cancel   context.CancelFunc
	// passed is closed if the check succeeds.
	passed chan struct{}

	mu         sync.Mutex
	waitingFor error
}

// startCheck replaces the informer's check, if it has one. It returns nil if the
// informer is not running.
func (i *Informer) startCheck(r *round) *check {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.startCheckLocked(r)
}

func (i *Informer) startCheckLocked(r *round) *check {
	if i.ctx == nil || i.ctx.Err() != nil {
		return nil
	}
	ctx, cancel := context.WithCancel(i.ctx)
	c := &check{informer: i, round: r, began: time.Now(), cancel: cancel, passed: make(chan struct{})}
	if replaced := i.check; replaced != nil {
		// The new check proves all that the old one would have, so it takes over its waiters.
		replaced.cancel()
		c.passed = replaced.passed
	}
	i.check = c
	i.checks.Go(func() {
		defer cancel()
		passed := c.run(ctx)

		i.mu.Lock()
		if i.check == c {
			if passed {
				close(c.passed)
			}
			i.check = nil
			i.listProblem.clear()
			i.resumeReads()
		}
		i.mu.Unlock()
		if passed && i.stream.isWatching() {
			i.checkIfBroken() // the watch may have broken, and come back, during this check
		}
	})
	return c
}

// checkIfBroken starts a check in the background if the informer's watch has been
// broken since the store was last verified. That is how every replica notices a
// restore of etcd, after which a watch can be accepted and deliver nothing.
func (i *Informer) checkIfBroken() {
	if _, unverified := i.stream.unverifiedBreaks(); !unverified {
		return
	}
	nobody, cancel := context.WithCancel(context.Background())
	cancel()

	i.mu.Lock()
	defer i.mu.Unlock()
	if i.check == nil {
		i.startCheckLocked(newRound(nobody))
	}
}

// isAwaited reports whether work is waiting for this check.
func (c *check) isAwaited() bool { return c.round.waiting.Err() == nil }

// run reports whether the store was proved current before ctx ended.
func (c *check) run(ctx context.Context) bool {
	i := c.informer
	c.waitFor(errNoList)
	select {
	case <-i.HasSyncedChecker().Done():
	case <-ctx.Done():
		return false
	}
	if i.stream.currentEndpoint() == nil && !scope.HasElection(ctx) {
		return true // there is no predecessor, and the client may be a fake
	}
	c.waitFor(errUntapped) // unless a Factory adopts it
	if !poll(ctx, func() bool { return i.stream.currentEndpoint() != nil }) {
		return false
	}
	// An earlier check may have found the store wrong. It cannot be judged until it
	// has been replaced, because it has no version in the meantime.
	c.waitFor(errors.New("it is being rebuilt"))
	if !poll(ctx, func() bool { return !i.stream.isRebuilding() }) {
		return false
	}

	breaks, thorough := i.stream.unverifiedBreaks()
	for suspects := sets.Set[entry](nil); ctx.Err() == nil; thorough = true {
		found, err := c.list(ctx, thorough)
		v := current
		switch {
		case ctx.Err() != nil:
			return false
		case err != nil:
			v = c.rebuild(ctx, err)
		case found.ahead != nil:
			i.pauseReads()
			v = c.rebuild(ctx, found.ahead)
		case found.diff != nil:
			v = c.await(ctx, found.diff, suspects)
		}

		switch v {
		case current:
			i.stream.verified(breaks)
			c.round.locked(func() { c.round.passed.Insert(i.resourceName()) })
			return true
		case unsure:
			suspects = sets.New(found.diff.pending...)
		case lagging, wrong:
		}
	}
	return false
}

// list tries until it has evidence. It returns an error if ctx ends, or if the
// server refuses to list: the informer may still be able to rebuild its store,
// since a streaming list needs only the right to watch.
func (c *check) list(ctx context.Context, thorough bool) (found evidence, _ error) {
	i := c.informer
	c.waitFor(errors.New("the list to compare it with has not arrived"))
	store := outlineOf(i.GetStore())
	timeout := firstListTimeout + time.Duration(store.objects)*listTimePerObject
	reconnectedAt := time.Now()

	for r := newRetry(nil); ; {
		var conn atomic.Pointer[net.Conn]
		endpoint := i.stream.currentEndpoint()
		server := endpoint.server
		err := server.try(ctx, endpoint.resourcePath(), r, func() (err error) {
			e := *i.stream.currentEndpoint() // with the latest credentials
			e.timeout, e.onConn = timeout, func(used net.Conn) { conn.Store(&used) }
			found, err = c.round.gather(ctx, i, &e, store, thorough)
			return err
		})
		if err == nil || ctx.Err() != nil {
			i.listProblem.clear()
			return found, ctx.Err()
		}
		i.listProblem.set(err)
		if errors.Is(err, errNoAnswer) {
			timeout = min(2*timeout, answerTimeout)
		}

		switch a, failingFor := answerOf(err), time.Since(r.firstFailure); {
		case a.code == http.StatusUnauthorized && failingFor < refusalGrace:
			i.stream.restartWatch() // the credentials that we copied have expired, and a new watch brings new ones
		case a.code == http.StatusUnauthorized, a.isRefusal() && (c.isAwaited() && failingFor >= settleTime || failingFor >= refusalGrace):
			return evidence{}, err
		case a.isRefusal(), a.isThrottling():
		case time.Since(reconnectedAt) >= reconnectAfter && !server.retries.succeededSince(reconnectedAt) && conn.Load() != nil:
			c.reconnect(ctx, *conn.Load(), err)
			reconnectedAt = time.Now()
		case server.retries.succeededSince(reconnectedAt):
			reconnectedAt = time.Now()
		}
	}
}

// await waits for the store to catch up with the list behind d. Each time that the
// watch has been silent for a while, it tries the next repair.
func (c *check) await(ctx context.Context, d *diff, suspects sets.Set[entry]) (v verdict) {
	i := c.informer
	conn, began, mustRebuild := i.stream.currentConn(), time.Now(), false
	repairs := []struct {
		after  time.Duration
		repair func()
	}{
		{500 * time.Millisecond, i.stream.restartWatch},
		{1500 * time.Millisecond, func() { c.reconnect(ctx, conn, errors.New(d.String())) }},
		{1500 * time.Millisecond, func() { mustRebuild = true }},
	}

	// The wait for the next repair begins anew after a repair, and when the store moves.
	waitingSince, version := began, i.storeVersion()
	poll(ctx, func() bool {
		if v = d.judge(suspects); v != lagging {
			return true
		}
		c.waitFor(errors.New(d.String()))
		if now := i.storeVersion(); now != version {
			waitingSince, version = time.Now(), now
		}
		if next := repairs[0]; min(i.stream.silentFor(), time.Since(waitingSince)) >= next.after {
			next.repair()
			repairs, waitingSince = repairs[1:], time.Now()
		}
		// Without versions to compare, a later change can only be seen in a new list.
		return mustRebuild || !d.comparable() && time.Since(began) >= reminderInterval
	})

	switch {
	case v == wrong:
		i.pauseReads()
		return c.rebuild(ctx, fmt.Errorf("its watch has lost events: %s", d))
	case mustRebuild:
		return c.rebuild(ctx, fmt.Errorf("its watch delivers nothing: %s", d))
	}
	return v
}

// reconnect closes conn, which may be nil. client-go then reopens the watches that
// were using it on a new connection, which a balancer may give to another server.
//
// It does nothing while a write is in flight, since that may be on the same
// connection. If the write hangs too, the elector's check of connections closes it.
func (c *check) reconnect(ctx context.Context, conn net.Conn, reason error) {
	writing := c.informer.stream.currentEndpoint().server.writes.Load() > 0
	if conn != nil && c.isAwaited() && !writing && conn.Close() == nil {
		klog.FromContext(ctx).Info("Replacing a connection on which a cache cannot catch up", "resource", c.informer.String(), "reason", reason)
	}
}

// rebuild has the informer replace its store with a consistent list. Its handlers
// get the usual events for whatever that changes.
func (c *check) rebuild(ctx context.Context, reason error) verdict {
	i := c.informer
	c.waitFor(fmt.Errorf("it is being rebuilt, because %w", reason))
	hasVersion := i.storeVersion() != ""
	i.stream.requestRelist()
	klog.FromContext(ctx).Info("Rebuilding the cache", "resource", i.String(), "reason", reason)

	if poll(ctx, func() bool { return !i.stream.isRebuilding() }) && hasVersion {
		return current
	}
	// With client-go's AtomicFIFO feature off, a store never has a version. Then we
	// know only that the list has been requested, and have to compare again.
	sleep.For(ctx, probeInterval)
	return lagging
}

func (c *check) waitFor(what error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.waitingFor = what
}

// reason says why the check has not passed yet.
func (c *check) reason() error {
	problem := c.informer.Problem()
	c.mu.Lock()
	defer c.mu.Unlock()
	return cmp.Or(problem, c.waitingFor)
}

func (c *check) hasPassed() bool {
	select {
	case <-c.passed:
		return true
	default:
		return false
	}
}
