package driver

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/stepdown/stepdown/lease/internal/clip"
)

// A standby whose watch is open sends no requests, and the server does not check the
// credentials of an open watch again. So a standby would learn that its token or its
// Role is gone only when it tried to take over. To find out sooner, it asks the server
// once per lease duration whether it may still update the Lease.

// health is what the Driver knows about its ability to take and keep the locks.
type health struct {
	// reviewAt is when the next access review is due, and denied is the last verdict.
	reviewAt time.Time
	denied   error
	// failedReviews counts the reviews in a row that gave no verdict.
	failedReviews int
	// problem is why the Driver cannot campaign, as last logged.
	problem error
}

// CanCampaign reports whether the locks have been read, and nothing suggests that this
// process would fail to take them if they were free.
func (s State) CanCampaign() bool {
	d := s.driver
	return d.running && d.health.problem == nil && !slices.ContainsFunc(d.locks, func(l *lock) bool { return !l.View().Known })
}

// checkHealth runs in every update. It sends the access review when that is due, and
// logs when the Driver loses or regains the ability to campaign.
func (d *Driver) checkHealth(s State) {
	h, period := &d.health, d.timings.LeaseDuration
	problem, failing := h.denied, false
	for _, l := range d.locks {
		if l.failingSince.IsZero() {
			continue
		}
		failing = true
		if limit := l.failingSince.Add(period); s.Now.Before(limit) {
			s.UpdateAt(limit)
		} else {
			problem = fmt.Errorf("requests for the %s have failed for %v: %w", l.Name(), period, s.LastError(l.Lock))
		}
	}

	switch {
	case !s.Campaigning() || failing || h.reviewAt.IsZero():
		// A leader's renewals, or the failing requests, already give the answer.
		h.reviewAt = s.Now.Add(period)
	case !s.Now.Before(h.reviewAt):
		h.reviewAt = s.Now.Add(period)
		d.reviewAccess()
	}
	s.UpdateAt(h.reviewAt)

	switch {
	case problem != nil && h.problem == nil:
		d.logger.Error(problem, "This replica cannot campaign, so it could not take over: check its credentials, its Role and its route to the API server")
	case problem == nil && h.problem != nil:
		d.logger.Info("This replica can campaign again")
	}
	h.problem = problem
}

func (d *Driver) reviewAccess() {
	lazy := d.pool.Current()
	d.goroutines.Go(func() {
		ctx, cancel := context.WithTimeout(d.ctx, d.timings.RequestTimeout())
		defer cancel()
		var allowed bool
		conn, err := lazy.Get()
		if err == nil {
			allowed, err = conn.MayUpdateLease(ctx)
		}
		d.Update(func(State) {
			failedBefore := d.health.failedReviews
			d.health.failedReviews = 0
			switch {
			case apierrors.IsUnauthorized(err):
				d.health.denied = fmt.Errorf("the API server rejects its credentials: %w", clip.Error(err))
			case apierrors.IsForbidden(err), apierrors.IsNotFound(err):
				d.health.denied = nil // the credentials are good, and the cluster allows no reviews
			case err != nil:
				// One failure can be bad luck. After two, an attempt to take over would
				// probably fail in the same way.
				d.logger.V(2).Info("Access review failed", "err", clip.Error(err))
				if d.health.failedReviews = failedBefore + 1; failedBefore > 0 {
					d.health.denied = fmt.Errorf("its access reviews keep failing: %w", clip.Error(err))
				}
			case allowed:
				d.health.denied = nil
			default:
				d.health.denied = errors.New("it is not allowed to update the Lease")
			}
		})
	})
}
