package pacing

import (
	"time"

	"github.com/stepdown/stepdown/lease/internal/election"
)

// Timings are the three configured durations. All other intervals derive from
// them.
type Timings struct {
	election.Timings
	// RetryPeriod is the time between renewals.
	RetryPeriod time.Duration
}

// Slack is the time from when a renewal is due until the term would end.
func (t Timings) Slack() time.Duration { return t.RenewDeadline - t.RetryPeriod }

// ToleratedOutage is the longest API outage that cannot end a term. It ends just
// before the last attempt to renew goes out.
func (t Timings) ToleratedOutage() time.Duration { return max(0, t.Slack()-500*time.Millisecond) }

// lastAttemptLead is how long before the deadline the last attempt goes out.
func (t Timings) lastAttemptLead() time.Duration { return min(400*time.Millisecond, t.Slack()/2) }

// HedgeDelay is how long a request may go unanswered before a second one is sent
// on a new connection, unless the server has been slow lately.
func (t Timings) HedgeDelay() time.Duration {
	return min(max(t.RetryPeriod/2, min(time.Second, t.Slack()/3)), 5*time.Second)
}

// RequestTimeout limits each request.
func (t Timings) RequestTimeout() time.Duration { return min(t.RenewDeadline/2, 30*time.Second) }

// outagePause is how far apart the attempts of a candidate may be when it holds nothing
// and cannot reach the server. That lets it rejoin within two seconds of the server's
// return, with as few requests as possible. Slower timings space them further apart.
func (t Timings) outagePause() time.Duration { return min(t.RetryPeriod*9/10, 1800*time.Millisecond) }

// leaderOutagePause is how far apart the attempts of a leader may be when it cannot reach
// the server and has so long left until its deadline. It can work as soon as the server
// is back, with or without a renewal, so it needs frequent attempts only near the deadline.
func (t Timings) leaderOutagePause(left time.Duration) time.Duration {
	return min(left/8, 2*t.RetryPeriod)
}

// HeadStart is how long a candidate that could not use the Lease leaves it to others.
// A standby that watches needs only milliseconds.
func (t Timings) HeadStart() time.Duration { return min(t.RetryPeriod*3/4, 5*time.Second) }

// MaxSilence is how long it takes to be sure that two renewals were missed.
func (t Timings) MaxSilence() time.Duration { return 2*t.RetryPeriod + t.RetryPeriod/4 }
