package ctrlruntime

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cluster"

	"github.com/stepdown/stepdown/internal/events"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	flushPoll = 10 * time.Millisecond

	// A flush is over when no Event has been on its way for flushQuiet. It lasts at
	// least flushMinimum, so that an Event that was only just recorded can get as far
	// as a request.
	flushQuiet   = 250 * time.Millisecond
	flushMinimum = 50 * time.Millisecond
)

// An eventSender provides the event recorders, and sends their last Events before
// the process exits. client-go's broadcasters neither show their queues nor drain
// them, but they send without a pause until those are empty. So the sender watches
// their requests, and keeps them running until the requests have ceased. A marker at
// the end of the queue, as in package events, would not do: the broadcaster of the
// events.k8s.io API sends in no particular order.
type eventSender struct {
	// cluster is there for its recorders. Its cache stays empty.
	cluster cluster.Cluster

	flushing   context.Context
	beginFlush context.CancelFunc

	mu         sync.Mutex
	inFlight   int
	lastAnswer time.Time
}

func newEventSender(cfg *rest.Config, opts cluster.Option) (_ *eventSender, err error) {
	s := &eventSender{}
	s.flushing, s.beginFlush = context.WithCancel(context.Background())

	cfg = rest.CopyConfig(cfg)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return eventTransport{s, next} })
	if cfg.RateLimiter == nil && cfg.QPS > 0 {
		cfg.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(cfg.QPS, cmp.Or(cfg.Burst, rest.DefaultBurst))
	}
	if cfg.RateLimiter != nil {
		cfg.RateLimiter = limitUntil{cfg.RateLimiter, s.flushing}
	}
	if s.cluster, err = cluster.New(cfg, opts); err != nil {
		return nil, fmt.Errorf("making the event recorders: %w", err)
	}
	return s, nil
}

// run belongs among the servers, which stop last.
func (s *eventSender) run(ctx context.Context, report func(error)) error {
	recording, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	context.AfterFunc(ctx, func() {
		s.flush(lifecycle.Finishing(ctx))
		stop()
	})
	report(nil)
	return s.cluster.Start(recording)
}

func (s *eventSender) flush(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, events.FlushTimeout)
	defer cancel()
	s.beginFlush()
	for pause := flushMinimum; sleep.For(ctx, pause); pause = flushPoll {
		if s.quiet() {
			return
		}
	}
	if !s.quiet() {
		klog.FromContext(ctx).Info("Warning: stopping before all Events have been sent")
	}
}

func (s *eventSender) quiet() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.inFlight == 0 && time.Since(s.lastAnswer) >= flushQuiet
}

type eventTransport struct {
	sender *eventSender
	next   http.RoundTripper
}

// WrappedRoundTripper lets client-go reach the transport to close connections.
func (t eventTransport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t eventTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	s := t.sender
	s.mu.Lock()
	s.inFlight++
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.inFlight--
		s.lastAnswer = time.Now()
	}()
	return t.next.RoundTrip(req)
}

// limitUntil lifts the client's rate limit for the flush, where its pauses would
// use up the time and pass for the end of the queue.
type limitUntil struct {
	flowcontrol.RateLimiter
	lifted context.Context
}

func (l limitUntil) Wait(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.lifted, cancel)()
	if err := l.RateLimiter.Wait(ctx); l.lifted.Err() == nil {
		return err
	}
	return nil
}
