package catchup

import (
	"cmp"
	"context"
	"fmt"
	"time"
)

// maxReadWait is how long reads wait for a store that is behind for no reason that
// the server has given. After that they fail at once.
const maxReadWait = 2 * time.Minute

// A lag is a period in which an informer's store is known to be behind.
type lag struct {
	since time.Time
	over  chan struct{}
}

func (i *Informer) pauseReads() {
	i.behind.CompareAndSwap(nil, &lag{time.Now(), make(chan struct{})})
}

// pauseReadsUnlessPassed reports whether it has paused them. A check passes and
// resumes reads under the same lock, so they cannot stay paused after it.
func (i *Informer) pauseReadsUnlessPassed(c *check) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	if c.hasPassed() || i.check == nil {
		return false
	}
	i.pauseReads()
	return true
}

func (i *Informer) resumeReads() {
	if l := i.behind.Swap(nil); l != nil {
		close(l.over)
	}
}

// Current reports whether [Informer.AwaitCurrent] would return nil at once.
func (i *Informer) Current() bool {
	if i.set == nil {
		i.noteTerm()
	}
	return i.behind.Load() == nil && (i.set != nil || i.HasSynced())
}

// AwaitCurrent is called before a read of the store. It returns nil at once unless
// the store is known to be behind, or wrong. Then it waits for the repair.
//
// If the server refuses or cannot serve the resource, the repair may take long, so
// after a few seconds reads fail at once with the reason. That keeps one resource
// from tying up every worker.
func (i *Informer) AwaitCurrent(ctx context.Context) error {
	l := i.behind.Load()
	if l == nil {
		return nil
	}
	recheck := time.NewTicker(recheckInterval)
	defer recheck.Stop()
	for {
		problem, waited := i.Problem(), time.Since(l.since)
		if waited >= maxReadWait || waited >= refusalGrace && i.hasOwnProblem() {
			return fmt.Errorf("the cache of %s is not current: %w", i, cmp.Or(problem, errNoAnswer))
		}
		select {
		case <-l.over:
			return nil
		case <-recheck.C:
		case <-ctx.Done():
			return fmt.Errorf("waiting for the cache of %s to catch up: %w", i, ctx.Err())
		}
	}
}
