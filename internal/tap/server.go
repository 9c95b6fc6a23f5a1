package tap

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
)

const (
	// maxConcurrent is how many lists, and watches that are being opened, may be waiting
	// for one server. A thousand at once can cost the Lease.
	maxConcurrent = 32
	// maxSlotTime is how long one request may keep others waiting, so that requests which
	// hang do not stop the rest.
	maxSlotTime = 2 * time.Second
	// throttleMemory is how long the limit stays reduced after a 429.
	throttleMemory = 30 * time.Second

	// reopenInterval spaces out the reopening of silent watches. Some servers send no
	// bookmarks on a quiet resource, and there every quiet watch looks silent.
	reopenInterval = 15 * time.Second
)

// A server paces the requests that informers, and the tap itself, send to one host.
type server struct {
	probe probe
	slots *semaphore.Weighted
	// nextInLine is held by the one request that is waiting for slots, so that the others
	// learn what a request costs only when their turn comes.
	nextInLine *semaphore.Weighted
	reopens    *rate.Limiter

	mu        sync.Mutex
	resources map[string]*resource
	// cost is how many slots a request takes. It doubles with each 429.
	cost        int64
	throttledAt time.Time
	// stalledWatchAt is when a silent watch last turned out to have missed something.
	stalledWatchAt time.Time
}

func newServer() *server {
	return &server{
		slots: semaphore.NewWeighted(maxConcurrent), nextInLine: semaphore.NewWeighted(1),
		reopens: rate.NewLimiter(rate.Every(reopenInterval), 1), resources: map[string]*resource{},
	}
}

// A resource is what the informers of one resource share.
type resource struct {
	// turn lets only one of their requests stand in line. Otherwise a resource with one
	// informer could wait behind another that has one in each of a thousand namespaces.
	turn *semaphore.Weighted
	read atomic.Pointer[consistentRead]
}

func (e *endpoint) resource() *resource {
	// A proxy can serve several clusters on one host, and tells them apart by the path.
	s, path := e.server, e.groupPath()+"/"+e.Resource.Resource
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.resources[path] == nil {
		s.resources[path] = &resource{turn: semaphore.NewWeighted(1)}
	}
	return s.resources[path]
}

// try waits for the turn of a request, calls send, and records the result in failures.
// A first attempt waits only for a slot. A retry also waits for the probe, unless hurry
// lets it go.
func (e *endpoint) try(ctx context.Context, failures *streak, hurry <-chan struct{}, send func() error) error {
	s := e.server
	if err := s.probe.wait(ctx, *failures, hurry); err != nil {
		return err
	}
	release, err := s.acquire(ctx, e.resource())
	if err != nil {
		return err
	}
	defer release()

	if err = send(); err == nil {
		*failures = streak{}
		s.probe.succeeded()
		return nil
	}
	failures.add(err)
	if AnswerOf(err).isThrottling() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.cost, s.throttledAt = min(2*s.cost, maxConcurrent), time.Now()
	}
	return err
}

func (s *server) acquire(ctx context.Context, r *resource) (release func(), err error) {
	for _, line := range []*semaphore.Weighted{r.turn, s.nextInLine} {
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

func (s *server) currentCost() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.throttledAt) > throttleMemory {
		s.cost = 1
	}
	return s.cost
}

// mayReopen reports whether one more silent watch may be reopened now. Once one of them
// is found to have stalled, the others do not have to wait.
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
