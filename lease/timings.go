package lease

import (
	"cmp"
	"fmt"
	"math"
	"time"
)

// A Profile is a set of timings: lease duration, renew deadline, retry period.
type Profile string

const (
	// Auto asks the cluster which of the other profiles suits it.
	Auto Profile = "auto"
	// Kubernetes is 15 s, 10 s and 2 s, as its own controllers use.
	Kubernetes Profile = "kubernetes"
	// OpenShift is 137 s, 107 s and 26 s, which rides out an API server rollout.
	OpenShift Profile = "openshift"
	// SingleNode is 270 s, 240 s and 60 s, for a cluster with one API server.
	SingleNode Profile = "single-node"
)

const (
	// client-go notices renewals at a precision of one second, so its standbys
	// can start counting that much early.
	minMargin = time.Second

	// minRetry is as often as the election's rate limiter lets a leader renew.
	minRetry = time.Second / electionQPS

	// maxDuration is the most that the record's int32 of seconds can hold.
	maxDuration = math.MaxInt32 * time.Second
)

type timings struct {
	duration, renewDeadline, retry time.Duration
}

func (p Profile) timings() (t timings, known bool) {
	switch p {
	case Kubernetes:
		return timings{15 * time.Second, 10 * time.Second, 2 * time.Second}, true
	case OpenShift:
		return timings{137 * time.Second, 107 * time.Second, 26 * time.Second}, true
	case SingleNode:
		return timings{270 * time.Second, 240 * time.Second, 60 * time.Second}, true
	default:
		return timings{}, false
	}
}

// timings lays the explicit values over those of p.
func (o Options) timings(p Profile) timings {
	base, _ := p.timings()
	return timings{
		duration:      cmp.Or(o.LeaseDuration, base.duration),
		renewDeadline: cmp.Or(o.RenewDeadline, base.renewDeadline),
		retry:         cmp.Or(o.RetryPeriod, base.retry),
	}
}

func (t timings) validate() error {
	switch {
	case t.duration < 0 || t.renewDeadline < 0 || t.retry < 0:
		return fmt.Errorf("a timing is negative (lease duration %v, renew deadline %v, retry period %v): make it positive, or zero for the profile's value",
			t.duration, t.renewDeadline, t.retry)
	case t.duration > maxDuration:
		return fmt.Errorf("the lease duration %v does not fit in a Lease: shorten it", t.duration)
	case t.retry < minRetry:
		return fmt.Errorf("the retry period %v would flood the API server: make it at least %v", t.retry, minRetry)
	case t.margin() < minMargin:
		return fmt.Errorf("the lease duration %v must exceed the renew deadline %v by at least %v, the margin between two leaders: raise the lease duration or lower the renew deadline",
			t.duration, t.renewDeadline, minMargin)
	case t.renewDeadline-t.retry <= t.retry/5:
		return fmt.Errorf("the renew deadline %v must exceed the retry period %v by more than a fifth, or no renewal has time to succeed: raise the renew deadline or lower the retry period",
			t.renewDeadline, t.retry)
	}
	return nil
}

// margin is the least time between one leader's last write and a takeover.
func (t timings) margin() time.Duration { return t.duration - t.renewDeadline }

// recorded is the duration in whole seconds. Rounding down would let standbys
// in early.
func (t timings) recorded() time.Duration {
	return (t.duration + time.Second - 1).Truncate(time.Second)
}

// slack is the time from when a renewal is due until the term would end.
func (t timings) slack() time.Duration { return t.renewDeadline - t.retry }

// tolerated is the longest API outage that cannot cost the lease.
func (t timings) tolerated() time.Duration { return max(0, t.slack()-500*time.Millisecond) }

// lastChance is how long before the deadline the final attempt goes out.
func (t timings) lastChance() time.Duration { return min(400*time.Millisecond, t.slack()/2) }

// patience is how long a request to a prompt server may go unanswered before
// another is sent beside it. The first is left to run, since it may only be slow.
func (t timings) patience() time.Duration {
	return min(max(t.retry/2, min(time.Second, t.slack()/3)), 5*time.Second)
}

// attemptTimeout bounds each request.
func (t timings) attemptTimeout() time.Duration { return min(t.renewDeadline/2, 30*time.Second) }

// silence is how long it takes to miss two renewals.
func (t timings) silence() time.Duration { return 2*t.retry + t.retry/4 }

// backoff is the pause after the given number of failures in a row. jitter is
// in [0, 1).
func (t timings) backoff(failures int, jitter float64) time.Duration {
	full := min(50*time.Millisecond<<min(failures, 16), t.retry/2)
	return full/2 + time.Duration(jitter*float64(full/2))
}
