package catchup

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/scope"
)

const (
	// reminderInterval is how often a long wait logs what it is waiting for.
	reminderInterval = 5 * time.Second
	// recheckInterval is how often a wait looks for a reason to end early.
	recheckInterval = 20 * time.Millisecond
)

var errUntapped = errors.New("its requests cannot be seen: build its client from the Operator's Config or from informers.Tap, " +
	"and have its ListWatch pass on the context (ListWithContextFunc, or code-generator v0.33 and later)")

// All returns once each informer has synced, its store reflects every write that
// was complete when the call began, and its tracked handlers have seen that store.
// If ctx has a [scope.Win], the writes are those that were complete at the win.
//
// An error is never proof, so it also waits for a resource that is gone or forbidden.
func All(ctx context.Context, informers []*Informer) error {
	if err := awaitSync(ctx, informers, syncOptions{report: func(error) {}, hurry: true}); err != nil {
		return err
	}
	return catchUp(ctx, informers, never)
}

func never(*check) bool { return false }

// catchUp checks the informers, and waits for each until it has passed or
// mayLeave returns true. A check that is left goes on in the background.
func catchUp(ctx context.Context, informers []*Informer, mayLeave func(*check) bool) error {
	// The server of each informer limits how many lists are sent at a time.
	group, ctx := errgroup.WithContext(ctx)
	r := newRound(ctx)
	for _, i := range informers {
		group.Go(func() error {
			if err := i.catchUp(ctx, r, mayLeave); err != nil {
				return fmt.Errorf("cannot catch up on %s: %w", i, err)
			}
			return nil
		})
	}
	return group.Wait()
}

func (i *Informer) catchUp(ctx context.Context, r *round, mayLeave func(*check) bool) error {
	i.lastCatchUp.Store(&catchUpStart{time.Now(), i.storeVersion()})
	switch {
	case i.IsStopped():
		return nil
	case i.stream.currentEndpoint() != nil || !i.HasSynced():
		if c := i.startCheck(r); c != nil {
			i.Hurry()
			if err := c.wait(ctx, mayLeave); err != nil {
				return err
			}
		}
	case scope.HasElection(ctx):
		return errUntapped
	default:
		// Without an election there is no predecessor, and the client may be a fake.
	}
	return i.awaitHandlers(ctx)
}

func (c *check) wait(ctx context.Context, mayLeave func(*check) bool) error {
	i, logger := c.informer, klog.FromContext(ctx)
	recheck, remind := time.NewTicker(recheckInterval), time.NewTicker(reminderInterval)
	defer recheck.Stop()
	defer remind.Stop()

	for !i.IsStopped() {
		if mayLeave(c) {
			if i.pauseReadsUnlessPassed(c) && i.HasSynced() && c.round.isFirstLeftBehind(i.resourceName()) {
				logger.Info("Warning: going on without a cache that has not caught up", "resource", i.String(), "reason", c.reason())
			}
			return nil
		}
		select {
		case <-c.passed:
			return nil
		case <-recheck.C:
		case <-remind.C:
			logger.Info("Waiting for the cache to catch up", "resource", i.String(), "reason", c.reason())
		case <-ctx.Done():
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				i.pauseReadsUnlessPassed(c) // the caller may go on regardless
			}
			return Interrupted(ctx, c.reason())
		}
	}
	return nil
}
