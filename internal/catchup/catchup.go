package catchup

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/internal/tap"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	// diagnosisInterval is how often a wait looks at the reasons for it. Its end is noticed at once.
	diagnosisInterval = 250 * time.Millisecond
	// reminderInterval is how often a long wait logs what it is waiting for.
	reminderInterval = 5 * time.Second
	// maxRefusal is how long a leader goes on with a store whose resource is refused. It is
	// enough for an API server to start, or for a chart to put back a Role.
	maxRefusal = 15 * time.Second
)

// All returns once each informer has synced, its store has every write that was complete
// at the win, and its tracked handlers have seen that store. Outside a term, the writes are
// those that were complete when the call began.
//
// It waits for a resource that is gone or forbidden, as for any other that is not proved.
// It passes over an informer that the program has stopped.
func All(ctx context.Context, informers []*Informer) error {
	if scope.From(ctx).TermNumber() == 0 {
		Doubt(informers)
	}
	// All checks run at once. The tap limits how many lists are sent at a time.
	begin := func() {
		for _, i := range informers {
			_, _ = i.advance(true) // await gets any error again
			if i.isMissing() {
				i.Hurry() // a leader may be installing the CRD just now
			}
		}
	}
	begin()

	ticker, remind := time.NewTicker(diagnosisInterval), reminder(ctx, "Waiting for the cache to catch up")
	defer ticker.Stop()
	for _, i := range informers {
		err := i.await(ctx, true, ticker.C, func() error {
			if i.IsStopped() {
				return errStopped
			}
			begin() // for those that have synced meanwhile
			remind(i, i.waitingFor())
			return nil
		})
		if err == nil {
			err = i.awaitHandlers(ctx, remind)
		}
		if err != nil && !i.IsStopped() {
			return fmt.Errorf("cannot catch up on %s: %w", i, err)
		}
	}
	return ctx.Err()
}

// Hold is for informers whose stores the write loops read directly. It returns nil when ctx
// ends. But if the server goes on refusing one during a term, its store stands still while
// the objects change, and only stopping the loops can keep them from acting on it. Hold then
// restarts their group, whose new cache waits for the resource. Outside a group it returns an
// error, which shuts the process down.
func Hold(ctx context.Context, informers func() []*Informer) error {
	isRefused := func(i *Informer) bool {
		if code := tap.AnswerOf(i.Problem()).Code; code != http.StatusForbidden && code != http.StatusNotFound {
			return false
		}
		_, err := lifecycle.Leading(ctx) // until then, the catch-up holds the loops
		return err == nil
	}
	for sleep.For(ctx, diagnosisInterval) {
		for _, i := range informers() {
			if !isRefused(i) || !scope.HasElection(ctx) {
				continue
			}
			// The refusal may pass, or concern only watches. A new proof then succeeds.
			limited, cancel := context.WithTimeout(ctx, maxRefusal)
			err := i.Await(limited)
			cancel()
			if err == nil || ctx.Err() != nil || i.IsStopped() || !isRefused(i) {
				continue
			}
			stopped, group := fmt.Errorf("the cache of %s has stopped: %w", i, i.Problem()), scope.GroupOf(ctx)
			if group.Name() == "" {
				return fmt.Errorf("%w (to go on leading without that resource, use informers.Optional or a group)", stopped)
			}
			group.Restart(stopped)
		}
	}
	return nil
}

// Doubt voids the proofs of the informers, so that the next covers every write until now.
func Doubt(informers []*Informer) {
	for _, i := range informers {
		i.stream.Load().Doubt()
	}
}

// reminder returns a function that logs its arguments once in each reminder interval,
// however many informers are being waited for.
func reminder(ctx context.Context, message string) func(*Informer, error) {
	loggedAt := time.Now()
	return func(i *Informer, reason error) {
		if time.Since(loggedAt) >= reminderInterval {
			loggedAt = time.Now()
			klog.FromContext(ctx).Info(message, "resource", i.String(), "reason", reason)
		}
	}
}

// Unsynced says why each of the informers has not synced, or is nil if all have.
func Unsynced(informers []*Informer) error {
	var reasons []error
	for _, i := range informers {
		if !i.HasSynced() && !i.IsStopped() {
			reasons = append(reasons, fmt.Errorf("cannot sync %s: %w", i, i.waitingFor()))
		}
	}
	return errors.Join(reasons...)
}

// AwaitSync returns nil once the informers have synced. Until then it passes the reasons to
// report, and logs them every few seconds.
func AwaitSync(ctx context.Context, informers []*Informer, report func(error)) error {
	reasons := func() error {
		err := Unsynced(informers)
		// Such a cache may be waiting for the very process that waits for it.
		if slices.ContainsFunc(informers, func(i *Informer) bool {
			return i.isMissing() || !i.HasSynced() && tap.AnswerOf(i.Problem()).IsConversionFailure()
		}) && err != nil {
			return fmt.Errorf("%w; if that needs this operator to be ready or to lead, "+
				"make the cache with informers.Optional, and call informers.Await in leader init", err)
		}
		return err
	}

	ticker, remind := time.NewTicker(diagnosisInterval), reminder(ctx, "Waiting for the cache to sync")
	defer ticker.Stop()
	for _, i := range informers {
		for !i.HasSynced() && !i.IsStopped() {
			select {
			case <-i.HasSyncedChecker().Done():
			case <-ticker.C:
				if reason := reasons(); reason != nil {
					report(reason)
					remind(i, reason)
				}
			case <-ctx.Done():
				return retry.Interrupted(ctx, reasons())
			}
		}
	}
	return nil
}

// AwaitUsable returns nil once nothing stands in the way of a later catch-up of those
// informers that have synced. Until then it passes the obstacle to report. A replica that
// could never lead must not look ready, or a rollout would replace the good replicas with it.
func AwaitUsable(ctx context.Context, informers []*Informer, report func(error)) error {
	if !scope.HasElection(ctx) {
		return nil
	}
	var group errgroup.Group
	for _, i := range informers {
		if !i.HasSynced() || i.IsStopped() {
			continue
		}
		group.Go(func() error {
			blame := func(err error) error { return fmt.Errorf("cannot catch up on %s: %w", i, err) }
			if i.isTapped() {
				return i.stream.Load().AwaitListPermission(ctx, i.LastSyncResourceVersion(), func(err error) { report(blame(err)) })
			}
			// Nothing will change that, so the replica stays unready until it is stopped.
			report(blame(errUntapped))
			klog.FromContext(ctx).Error(blame(errUntapped), "This replica could not lead, so it stays unready")
			<-ctx.Done()
			return ctx.Err()
		})
	}
	return group.Wait()
}
