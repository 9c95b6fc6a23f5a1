package driver

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/clip"
)

const (
	// eventDelay keeps an Event from competing with the handover that it reports.
	eventDelay = 100 * time.Millisecond
	// eventFlushTimeout is the longest that Events can delay an exit.
	eventFlushTimeout = 2 * time.Second
)

// PostEvent creates event in the background. Nothing depends on an Event, so it is
// tried once, and a failure is only logged.
func (s State) PostEvent(event *corev1.Event) {
	d := s.driver
	if !d.running {
		return
	}
	lazy := d.pool.Current()
	d.events.Go(func() {
		ctx, cancel := context.WithTimeout(d.ctx, max(eventFlushTimeout, d.timings.RequestTimeout()))
		defer cancel()
		sleep.For(ctx, eventDelay)
		conn, err := lazy.Get()
		if err == nil {
			err = conn.PostEvent(ctx, event)
		}
		if err != nil {
			d.logger.Info("Warning: an Event was not recorded", "event", event.Message, "err", clip.Error(err))
		}
	})
}

// AwaitEvents waits briefly for the Events that have been posted.
func (d *Driver) AwaitEvents(ctx context.Context) { waitAtMost(ctx, &d.events, eventFlushTimeout) }
