package driver

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/store"
)

// watch keeps a watch open on l until the Driver is closed.
func (d *Driver) watch(l *lock) {
	loggedForbidden := false
	for d.ctx.Err() == nil {
		// Do not wait for ever, in case it is only the requests that fail.
		patience, cancel := context.WithTimeout(d.ctx, 2*d.timings.LeaseDuration)
		d.Await(patience, func(State) bool { return !l.pacer.WatchShouldWait() })
		cancel()

		ctx, restart := context.WithCancel(d.ctx)
		var lazy *store.LazyConnection
		d.Update(func(State) {
			lazy, l.restartWatch = d.pool.Current(), restart
			l.pacer.WatchOpened()
		})

		openedAt := time.Now()
		conn, err := lazy.Get()
		if err == nil {
			err = conn.Stores[l.index].Watch(ctx, func(r election.Record) {
				d.Update(func(s State) { d.handleWatched(s, l, r) })
			})
		}

		if ctx.Err() != nil || time.Since(openedAt) > d.timings.RetryPeriod {
			d.Update(func(State) { l.pacer.WatchEnded() })
		} else {
			var pause time.Duration
			d.Update(func(State) { pause = l.pacer.WatchFailed(err) })
			switch forbidden := apierrors.IsForbidden(err); {
			case forbidden && !loggedForbidden:
				loggedForbidden = true
				d.logger.Info("Watching the lock is forbidden, so it is polled: grant the watch verb for a quick handover", "lock", l.Name(), "err", clip.Error(err))
			case !forbidden && err != nil:
				d.logger.V(2).Info("Watch on the lock failed", "lock", l.Name(), "err", clip.Error(err))
			}
			sleep.For(ctx, pause)
		}
		restart()
	}
}

func (d *Driver) handleWatched(s State, l *lock, r election.Record) {
	l.pacer.Watched(s.Now, r)
	if l.index == 0 {
		d.hooks.LeaseWatched(r.Version)
	}
	// While another holder renews, a standby sends no request that could succeed.
	if r.Holder != "" && !l.NeedsRelease() && !l.Free(s.Now) {
		l.failingSince = time.Time{}
	}
}

// restartWatches moves the watches to the pool's current connection.
func (d *Driver) restartWatches() {
	for _, l := range d.locks {
		l.restartWatch()
	}
	if d.pods != nil {
		d.pods.restartWatches()
	}
}
