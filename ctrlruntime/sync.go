package ctrlruntime

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/catchup"
	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	// A call of a cache's own WaitForCacheSync gets firstSyncAttempt, and then twice as
	// long each time, up to lastSyncAttempt.
	firstSyncAttempt = 20 * time.Millisecond
	lastSyncAttempt  = 2 * time.Second

	// troubleGrace is how long trouble that may pass by itself holds up readiness.
	troubleGrace = 5 * time.Second
)

var errNotSynced = errors.New("a cache has not started, or says that it has not synced")

// awaitReady returns once waiting any longer for the cache is unlikely to help. It
// fails only if ctx ends.
func (c *followedCache) awaitReady(ctx context.Context, report func(error)) error {
	waiting, giveUp := context.WithCancel(ctx)
	defer giveUp()
	began := time.Now()
	_ = c.awaitSync(waiting, func(reason error) { // fails only when waiting ends
		if report(reason); c.canGoOnWithout(time.Since(began)) {
			giveUp()
		}
	})
	return ctx.Err()
}

// canGoOnWithout decides about the informers that have not synced, where the server
// has not put the blame on their kind.
func (c *followedCache) canGoOnWithout(waited time.Duration) bool {
	var synced, failing bool
	for _, i := range c.set.Informers() {
		switch {
		case i.HasSynced():
			synced = true
		case i.Problem() != nil:
			failing = true
		default:
			return false // its first list is on its way
		}
	}
	if c.primary {
		// If no kind has synced, the server may be out of reach, and the replica could not lead.
		return synced && failing && waited >= troubleGrace
	}
	// Its cluster may be down, or its Start may be waiting for a runnable or a win.
	return failing || waited >= troubleGrace
}

// awaitSync returns once the cache has started, and each of its informers has
// synced or has a problem of its own.
func (c *followedCache) awaitSync(ctx context.Context, report func(error)) error {
	for attempt := firstSyncAttempt; ctx.Err() == nil; attempt = min(2*attempt, lastSyncAttempt) {
		awaited := c.set.Informers()
		if err := c.set.AwaitSync(ctx, report); err != nil {
			return err
		}
		if slices.ContainsFunc(awaited, func(i *catchup.Informer) bool { return !i.HasSynced() || !i.Current() }) {
			return c.set.AwaitSync(ctx, report) // for those that have begun to run meanwhile
		}
		// Only the cache itself knows whether it has started, and of informers whose
		// goroutines have yet to begin. It is asked briefly, because it would wait for
		// ever if one of those ran into trouble.
		if c.innerSyncsWithin(ctx, attempt) {
			return nil
		}
		report(errNotSynced)
	}
	return ctx.Err()
}

func (c *followedCache) innerSyncsWithin(ctx context.Context, timeout time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if c.inner.WaitForCacheSync(ctx) {
		return true
	}
	<-ctx.Done() // in case it gave up early
	return false
}

// awaitHeld waits until the informers that the program uses directly have synced and
// are current. It reports false if ctx ends first.
//
// The stock manager starts no runnable before those have synced, and programs rely on
// it: to one that cleans up orphans, an empty store says that everything is one.
func (c *followedCache) awaitHeld(ctx context.Context) bool {
	for logged := false; ; logged = true {
		i := c.heldAndBehind()
		if i == nil {
			return true
		}
		if !logged {
			klog.FromContext(ctx).Info("Waiting for an informer that the program uses directly", "resource", i.String())
		}
		if !sleep.For(ctx, currentPoll) {
			return false
		}
	}
}

func (c *followedCache) heldAndBehind() *informer {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, informers := range c.byKind {
		for _, i := range informers {
			if !i.HasSynced() && i.isHeld() {
				return i
			}
		}
	}
	return nil
}
