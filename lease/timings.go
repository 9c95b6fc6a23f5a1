package lease

import (
	"cmp"
	"fmt"
	"time"

	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/pacing"
	"github.com/stepdown/stepdown/lease/internal/store"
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
	// minMargin allows for client-go, which notices renewals at a precision of one
	// second. Its standbys can therefore start counting up to a second early.
	minMargin = time.Second

	// minRetry is the shortest retry period that the election's rate limiter allows.
	minRetry = time.Second / store.QPS
)

func newTimings(leaseDuration, renewDeadline, retryPeriod time.Duration) pacing.Timings {
	return pacing.Timings{Timings: election.Timings{LeaseDuration: leaseDuration, RenewDeadline: renewDeadline}, RetryPeriod: retryPeriod}
}

func (p Profile) timings() (t pacing.Timings, known bool) {
	switch p {
	case Kubernetes:
		return newTimings(15*time.Second, 10*time.Second, 2*time.Second), true
	case OpenShift:
		return newTimings(137*time.Second, 107*time.Second, 26*time.Second), true
	case SingleNode:
		return newTimings(270*time.Second, 240*time.Second, 60*time.Second), true
	default:
		return pacing.Timings{}, false
	}
}

// timings returns the explicit timings, with p's values for those that are zero.
func (o Options) timings(p Profile) pacing.Timings {
	base, _ := p.timings()
	return newTimings(cmp.Or(o.LeaseDuration, base.LeaseDuration), cmp.Or(o.RenewDeadline, base.RenewDeadline), cmp.Or(o.RetryPeriod, base.RetryPeriod))
}

func checkTimings(t pacing.Timings) error {
	switch {
	case t.LeaseDuration < 0 || t.RenewDeadline < 0 || t.RetryPeriod < 0:
		return fmt.Errorf("a timing is negative (lease duration %v, renew deadline %v, retry period %v): make it positive, or zero for the profile's value",
			t.LeaseDuration, t.RenewDeadline, t.RetryPeriod)
	case t.LeaseDuration > store.MaxDuration:
		return fmt.Errorf("the lease duration %v does not fit in a Lease: shorten it", t.LeaseDuration)
	case t.RetryPeriod < minRetry:
		return fmt.Errorf("the retry period %v would flood the API server: make it at least %v", t.RetryPeriod, minRetry)
	case t.Margin() < minMargin:
		return fmt.Errorf("the lease duration %v must exceed the renew deadline %v by at least %v, the margin between two leaders: raise the lease duration or lower the renew deadline",
			t.LeaseDuration, t.RenewDeadline, minMargin)
	case t.RenewDeadline-t.RetryPeriod <= t.RetryPeriod/5:
		return fmt.Errorf("the renew deadline %v must exceed the retry period %v by more than a fifth, or no renewal has time to succeed: raise the renew deadline or lower the retry period",
			t.RenewDeadline, t.RetryPeriod)
	}
	return nil
}
