package catchup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/scope"
)

// diagnosisInterval is how often a wait for a sync reports its reasons. The sync
// itself is noticed at once.
const diagnosisInterval = 250 * time.Millisecond

var errNoList = errors.New("its first list has not arrived")

// cycleHint is for a cache that may be waiting for the very process that waits for it.
const cycleHint = "if that needs this operator to be ready or to lead, make the cache with informers.Optional, and call informers.Await in leader init"

// Unsynced says why each of the informers has not synced, or is nil if all have.
func Unsynced(informers []*Informer) error {
	var reasons []error
	for _, i := range informers {
		if i.HasSynced() || i.IsStopped() {
			continue
		}
		reason := cmp.Or(i.Problem(), errNoList)
		if a := answerOf(reason); i.set == nil && (a.code == http.StatusNotFound || a.isConversionFailure()) {
			reason = fmt.Errorf("%w; %s", reason, cycleHint)
		}
		reasons = append(reasons, fmt.Errorf("cannot sync %s: %w", i, reason))
	}
	return errors.Join(reasons...)
}

// AwaitSync returns nil once the informers have synced. Until then it passes the
// reasons to report, and logs them every few seconds.
func AwaitSync(ctx context.Context, informers []*Informer, report func(error)) error {
	return awaitSync(ctx, informers, syncOptions{report: report})
}

type syncOptions struct {
	report func(error)
	// hurry makes informers whose resource is missing ask for it again and again.
	// It is for a leader, which may have just installed the CRD.
	hurry bool
	// skip, if set, says which informers need not be waited for any longer.
	skip func(*Informer) bool
}

func awaitSync(ctx context.Context, informers []*Informer, opts syncOptions) error {
	diagnose, remind := time.NewTicker(diagnosisInterval), time.NewTicker(reminderInterval)
	defer diagnose.Stop()
	defer remind.Stop()

	for _, i := range informers {
		for !i.HasSynced() && !i.IsStopped() && (opts.skip == nil || !opts.skip(i)) {
			select {
			case <-i.HasSyncedChecker().Done():
			case <-diagnose.C:
				if reason := Unsynced(informers); reason != nil {
					opts.report(reason)
				}
				if opts.hurry && answerOf(i.Problem()).code == http.StatusNotFound {
					i.Hurry()
				}
			case <-remind.C:
				i.leaveBrokenServer()
				klog.FromContext(ctx).Info("Waiting for the cache to sync", "reason", Unsynced(informers))
			case <-ctx.Done():
				return Interrupted(ctx, Unsynced(informers))
			}
		}
	}
	return nil
}

// leaveBrokenServer closes the informer's connection if it has brought nothing but
// failures since the process started. A balancer keeps a connection on one server,
// and before the election nothing else would notice that this one is broken.
func (i *Informer) leaveBrokenServer() {
	e, conn, err := i.stream.currentEndpoint(), i.stream.currentConn(), i.stream.problem.get().err
	a := answerOf(err)
	if conn != nil && err != nil && !a.isRefusal() && !a.isThrottling() && !e.server.retries.succeededSince(time.Time{}) {
		_ = conn.Close() // it may be closed already
	}
}

// AwaitUsable returns nil once nothing stands in the way of a later catch-up of the
// informers, which must have synced. Until then it passes the obstacle to report. A
// replica that could never lead must not look ready, or a rollout would replace the
// good replicas with it.
func AwaitUsable(ctx context.Context, informers []*Informer, report func(error)) error {
	if !scope.HasElection(ctx) {
		return nil
	}
	informers = slices.DeleteFunc(slices.Clone(informers), (*Informer).IsStopped)
	if err := requireTapped(ctx, informers, report); err != nil {
		return err
	}
	var group errgroup.Group
	for _, i := range informers {
		group.Go(func() error { return i.awaitListPermission(ctx, report) })
	}
	return group.Wait()
}

// requireTapped returns nil if the tap has seen the requests of each informer that
// has synced. If not, nothing will change that, so it waits for ctx to end.
func requireTapped(ctx context.Context, informers []*Informer, report func(error)) error {
	for _, i := range informers {
		if i.HasSynced() && i.stream.currentEndpoint() == nil && scope.HasElection(i.logContext()) {
			err := fmt.Errorf("cannot catch up on %s: %w", i, errUntapped)
			report(err)
			klog.FromContext(ctx).Error(err, "This replica could not lead, so it stays unready")
			<-ctx.Done()
			return ctx.Err()
		}
	}
	return nil
}

// logEvery returns report, made to log its reason once in each reminder interval.
func logEvery(ctx context.Context, message string, report func(error)) func(error) {
	loggedAt := time.Now()
	return func(reason error) {
		if report(reason); time.Since(loggedAt) >= reminderInterval {
			loggedAt = time.Now()
			klog.FromContext(ctx).Info(message, "reason", reason)
		}
	}
}

// awaitListPermission is needed because a streaming list takes only the watch verb.
func (i *Informer) awaitListPermission(ctx context.Context, report func(error)) error {
	var hasListed bool
	i.stream.locked(func() { hasListed = i.stream.hasListed })
	if hasListed {
		return nil
	}
	defer i.listProblem.clear()

	for r := newRetry(nil); ; {
		e := *i.stream.currentEndpoint()
		e.timeout = firstListTimeout
		err := e.server.try(ctx, e.resourcePath(), r, func() error {
			// The watch cache has this version already, so the request costs little.
			_, err := e.page(ctx, url.Values{
				"limit": {"1"}, "resourceVersion": {cmp.Or(i.LastSyncResourceVersion(), "0")},
				"resourceVersionMatch": {string(metav1.ResourceVersionMatchNotOlderThan)},
			}, func(string, string) {})
			return err
		})
		// Any other failure says nothing about the permission, and may pass.
		if answerOf(err).code != http.StatusForbidden {
			return ctx.Err()
		}
		i.listProblem.set(err)
		report(fmt.Errorf("cannot catch up on %s: %w", i, err))
	}
}
