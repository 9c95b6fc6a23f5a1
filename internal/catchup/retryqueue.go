package catchup

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// probeInterval is the time between retries while nothing succeeds, however
	// many requests are waiting.
	probeInterval = 900 * time.Millisecond
	// An outage is long once it has lasted longOutage. The requests that began to fail
	// within sameOutage of each other are taken to have the same cause.
	longOutage = 10 * time.Second
	sameOutage = 5 * time.Second

	firstRetry = 50 * time.Millisecond
	// maxRefusalRetry is the longest pause after a 403, a 404 or a failed conversion.
	// Someone has to fix those, so there is no point in asking every second.
	maxRefusalRetry = 10 * time.Second
)

// A retry is the history of one request that is repeated until it succeeds.
type retry struct {
	// hurry lets the request skip its wait. It may be nil.
	hurry <-chan struct{}

	backoff                   wait.Backoff
	firstFailure, lastFailure time.Time
	notBefore                 time.Time
	// throttledOnce is set if the only failure so far was a 429. Our own burst may have
	// caused that, and the burst is over once other requests succeed.
	throttledOnce bool
}

func newRetry(hurry <-chan struct{}) *retry {
	return &retry{hurry: hurry, backoff: wait.Backoff{Duration: firstRetry, Factor: 2, Steps: math.MaxInt, Cap: maxRefusalRetry}}
}

func (r *retry) failed(err error) {
	r.throttledOnce = r.lastFailure.IsZero() && answerOf(err).isThrottling()
	if r.lastFailure = time.Now(); r.firstFailure.IsZero() {
		r.firstFailure = r.lastFailure
	}
	pause, a := r.backoff.Step(), answerOf(err)
	if !a.isRefusal() && !a.isConversionFailure() {
		pause = min(pause, probeInterval)
	}
	r.notBefore = r.lastFailure.Add(max(pause, a.retryAfter))
}

// A retryQueue makes all failing requests share one probe of the server.
//
// While nothing succeeds, it lets one request through in each probe interval. Each
// success lets two more through, so when the server is back the queue empties in
// a few round trips, and a server that is still struggling gets no more than it
// can answer.
//
// Some requests may fail for a reason of their own, such as an aggregated API
// that is down, and those are useless as probes. So the queue takes turns between
// the request that began to fail last, which was healthy until then, and the one
// that has waited longest.
//
// If all of them began to fail together, the first of those turns serves no purpose.
// In a long outage it is then left out, which halves the requests and still finds the
// server within two seconds of its return.
type retryQueue struct {
	mu        sync.Mutex
	waiting   []*waiter
	credit    int
	nextProbe time.Time
	takeOld   bool
	timer     *time.Timer

	succeededAt time.Time
}

type waiter struct {
	retry
	admitted chan struct{}
}

// wait returns when r may be sent. A first attempt does not wait.
func (q *retryQueue) wait(ctx context.Context, r *retry) error {
	if r.lastFailure.IsZero() {
		return nil
	}
	w := &waiter{*r, make(chan struct{})}
	q.update(func() { q.waiting = append(q.waiting, w) })
	select {
	case <-w.admitted:
		return nil
	case <-r.hurry:
	case <-ctx.Done():
	}
	q.update(func() { q.remove(w) })
	return ctx.Err()
}

func (q *retryQueue) succeeded() {
	q.update(func() { q.credit, q.succeededAt = q.credit+2, time.Now() })
}

// succeededSince reports whether any request has succeeded after t.
func (q *retryQueue) succeededSince(t time.Time) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.succeededAt.After(t)
}

func (q *retryQueue) remove(w *waiter) {
	q.waiting = slices.DeleteFunc(q.waiting, func(other *waiter) bool { return other == w })
}

// update applies change, admits every request whose turn has come, and sets the
// timer for the next.
func (q *retryQueue) update(change func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	change()

	now := time.Now()
	for q.credit > 0 || !now.Before(q.nextProbe) {
		interval := probeInterval
		if q.credit == 0 && q.inLongOutage(now) {
			interval, q.takeOld = 2*probeInterval, true
		}
		w := q.pick(now)
		if w == nil {
			break
		}
		if q.credit > 0 {
			q.credit--
		} else {
			q.nextProbe = now.Add(interval)
		}
		q.remove(w)
		close(w.admitted)
	}
	q.credit = min(q.credit, len(q.waiting))

	if q.timer != nil {
		q.timer.Stop()
	}
	if len(q.waiting) > 0 {
		wake := slices.MinFunc(q.waiting, func(a, b *waiter) int { return a.notBefore.Compare(b.notBefore) }).notBefore
		if q.credit == 0 && wake.Before(q.nextProbe) {
			wake = q.nextProbe
		}
		q.timer = time.AfterFunc(wake.Sub(now), func() { q.update(func() {}) })
	}
}

// inLongOutage reports whether the waiting requests all began to fail together, long ago,
// and nothing has succeeded since.
func (q *retryQueue) inLongOutage(now time.Time) bool {
	if len(q.waiting) == 0 {
		return false
	}
	byStart := func(a, b *waiter) int { return a.firstFailure.Compare(b.firstFailure) }
	first, last := slices.MinFunc(q.waiting, byStart).firstFailure, slices.MaxFunc(q.waiting, byStart).firstFailure
	return now.Sub(last) >= longOutage && last.Sub(first) <= sameOutage && !q.succeededAt.After(first)
}

// pick chooses among the requests that need not pause any longer. It returns nil if
// there is none.
func (q *retryQueue) pick(now time.Time) (best *waiter) {
	for _, w := range q.waiting {
		switch {
		case now.Before(w.notBefore) && (!w.throttledOnce || q.credit == 0):
		case best == nil,
			q.takeOld && w.lastFailure.Before(best.lastFailure),
			!q.takeOld && w.firstFailure.After(best.firstFailure):
			best = w
		}
	}
	if best != nil {
		q.takeOld = !q.takeOld
	}
	return best
}
