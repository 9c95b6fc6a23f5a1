package events

import (
	"cmp"
	"context"
	"net/http"
	"sync"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	// FlushTimeout is how long a shutdown waits for the queued Events.
	FlushTimeout = 5 * time.Second

	// QuietPeriod is how long no Event must have been on its way for a flush to be over.
	QuietPeriod = 250 * time.Millisecond

	// flushPoll is also the least that a flush takes, so that an Event that was only just
	// recorded can get as far as a request.
	flushPoll = QuietPeriod / 5

	// requestTimeout keeps one request that hangs from blocking the queue for good.
	requestTimeout = 10 * time.Second
)

// traffic follows the requests that carry Events.
//
// The broadcasters neither show their queues nor drain them. A marker at the end of the
// queue would not do, because the one for events.k8s.io sends in no particular order.
// But both send without a pause until they have nothing left, so a flush waits for
// their requests to cease.
type traffic struct {
	// flushing ends when the flush begins, and over when it has ended.
	flushing, over       context.Context
	beginFlush, endFlush context.CancelFunc

	mu         sync.Mutex
	inFlight   int
	lastAnswer time.Time
}

// watchTraffic returns a copy of cfg whose requests the result follows.
func watchTraffic(cfg *rest.Config) (*traffic, *rest.Config) {
	t := &traffic{}
	t.flushing, t.beginFlush = context.WithCancel(context.Background())
	t.over, t.endFlush = context.WithCancel(context.Background())

	cfg = rest.CopyConfig(cfg)
	cfg.Timeout = cmp.Or(cfg.Timeout, requestTimeout)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return transport{t, next} })
	if cfg.RateLimiter == nil && cfg.QPS > 0 {
		cfg.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(cfg.QPS, cmp.Or(cfg.Burst, rest.DefaultBurst))
	}
	if cfg.RateLimiter != nil {
		cfg.RateLimiter = limitUntil{cfg.RateLimiter, t.flushing}
	}
	return t, cfg
}

// flush reports whether the requests ceased in time. It cancels any that are left.
func (t *traffic) flush(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, FlushTimeout)
	defer cancel()
	t.beginFlush()
	defer t.endFlush()
	for sleep.For(ctx, flushPoll) {
		if t.isQuiet() {
			return true
		}
	}
	return t.isQuiet()
}

func (t *traffic) isQuiet() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.inFlight == 0 && time.Since(t.lastAnswer) >= QuietPeriod
}

func (t *traffic) begin() (answered func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.inFlight++
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.inFlight--
		t.lastAnswer = time.Now()
	}
}

type transport struct {
	traffic *traffic
	next    http.RoundTripper
}

// WrappedRoundTripper lets client-go reach the transport to close connections.
func (t transport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t transport) RoundTrip(req *http.Request) (*http.Response, error) {
	defer t.traffic.begin()()
	// The client's timeout frees this context once the body has been read.
	ctx, cancel := context.WithCancel(req.Context())
	defer context.AfterFunc(t.traffic.over, cancel)()
	return t.next.RoundTrip(req.WithContext(ctx))
}

// limitUntil lifts the client's rate limit for the flush, where its pauses would
// use up the time and pass for the end of the queue.
type limitUntil struct {
	flowcontrol.RateLimiter
	lifted context.Context
}

func (l limitUntil) Wait(ctx context.Context) error {
	// The broadcasters never cancel a request, so only the flush can end this wait.
	if err := l.RateLimiter.Wait(l.lifted); l.lifted.Err() == nil {
		return err
	}
	return ctx.Err()
}
