package catchup

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
)

const (
	// maxConcurrent is how many lists, and watches that are being opened, may be
	// waiting for one server.
	maxConcurrent = 8
	// maxSlotTime is how long one request may keep others waiting. Without this
	// limit, a few requests for a kind that hangs would stop every other kind.
	maxSlotTime = 2 * time.Second
	// throttleMemory is how long the concurrency stays reduced after a 429.
	throttleMemory = 30 * time.Second

	// reopenInterval spaces out the reopening of silent watches. Some servers send
	// no bookmarks on a quiet resource, and there every quiet watch looks silent.
	reopenInterval = 15 * time.Second
)

// A server paces the requests that informers and their checks send to one host.
type server struct {
	retries retryQueue
	// writes counts the other requests than GETs that are in flight.
	writes atomic.Int32

	slots *semaphore.Weighted
	// nextInLine is held by the one request that is waiting for slots, so that
	// the others learn what a request costs only when their turn comes.
	nextInLine *semaphore.Weighted
	reopens    *rate.Limiter

	mu sync.Mutex
	// lines has a line of requests for each resource. Only the first of each line waits
	// for nextInLine, so the resources take turns. Otherwise a resource with one informer
	// could wait behind another that has one for each of a thousand namespaces.
	lines map[string]*semaphore.Weighted
	// cost is how many slots a request takes. It doubles with each 429.
	cost        int64
	throttledAt time.Time
	// stalledWatchAt is when a reopened watch last turned out to have missed something.
	stalledWatchAt time.Time
}

func newServer() *server {
	return &server{
		slots:      semaphore.NewWeighted(maxConcurrent),
		nextInLine: semaphore.NewWeighted(1),
		lines:      map[string]*semaphore.Weighted{},
		reopens:    rate.NewLimiter(rate.Every(reopenInterval), 1),
	}
}

// try waits until r may make its next attempt on resource, calls send, and records the result.
func (s *server) try(ctx context.Context, resource string, r *retry, send func() error) error {
	if err := s.retries.wait(ctx, r); err != nil {
		return err
	}
	release, err := s.acquire(ctx, resource)
	if err != nil {
		return err
	}
	defer release()

	switch err = send(); {
	case ctx.Err() != nil:
	case err == nil:
		s.retries.succeeded()
	default:
		r.failed(err)
		if answerOf(err).isThrottling() {
			s.throttled()
		}
	}
	return err
}

func (s *server) acquire(ctx context.Context, resource string) (release func(), err error) {
	for _, line := range []*semaphore.Weighted{s.lineOf(resource), s.nextInLine} {
		if err := line.Acquire(ctx, 1); err != nil {
			return nil, err
		}
		defer line.Release(1)
	}

	cost := s.currentCost()
	if err := s.slots.Acquire(ctx, cost); err != nil {
		return nil, err
	}
	free := sync.OnceFunc(func() { s.slots.Release(cost) })
	timer := time.AfterFunc(maxSlotTime, free)
	return func() { timer.Stop(); free() }, nil
}

func (s *server) lineOf(resource string) *semaphore.Weighted {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lines[resource] == nil {
		s.lines[resource] = semaphore.NewWeighted(1)
	}
	return s.lines[resource]
}

func (s *server) currentCost() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.throttledAt) > throttleMemory {
		s.cost = 1
	}
	return s.cost
}

func (s *server) throttled() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cost, s.throttledAt = min(2*s.cost, maxConcurrent), time.Now()
}

// mayReopen reports whether one more silent watch may be reopened now. Once one
// of them is found to have stalled, the others do not have to wait.
func (s *server) mayReopen() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.stalledWatchAt) < silenceLimit || s.reopens.Allow()
}

func (s *server) foundStalledWatch() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stalledWatchAt = time.Now()
}
