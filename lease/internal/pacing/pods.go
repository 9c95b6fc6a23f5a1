package pacing

import (
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

const (
	// podWatchPause is the first pause after the watch of a Pod has failed.
	podWatchPause = 250 * time.Millisecond

	// briefPodFailures is how many failures in a row can come from a server that has just
	// started, and that forbids everything for a moment.
	briefPodFailures = 4
)

// A PodPacer times the attempts to watch one Pod. Without that watch a takeover only has
// to wait for the Lease to expire, so it backs off further than the watch of a lock does.
type PodPacer struct {
	timings           Timings
	failed, forbidden backoff
}

// NewPodPacer returns a PodPacer whose first attempt is due at once.
func NewPodPacer(t Timings) *PodPacer {
	return &PodPacer{
		timings:   t,
		failed:    backoff{first: podWatchPause, limit: t.LeaseDuration},
		forbidden: backoff{first: t.RetryPeriod, limit: maxForbiddenPause},
	}
}

// WatchEnded returns the pause after an attempt whose watch lasted that long, and ended with err.
func (p *PodPacer) WatchEnded(lasted time.Duration, err error) time.Duration {
	if lasted >= p.timings.RetryPeriod {
		p.failed.reset()
		p.forbidden.reset()
		return 0
	}
	pause := p.failed.fail()
	if p.KeepsFailing() && apierrors.IsForbidden(err) {
		return p.forbidden.fail()
	}
	return pause
}

// KeepsFailing reports whether the failures have gone on for long enough to be reported.
func (p *PodPacer) KeepsFailing() bool { return p.failed.failures > briefPodFailures }
