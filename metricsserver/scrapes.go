package metricsserver

import (
	"context"
	"log"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/klog/v2"
)

// scrapes serves /metrics, and can tell when it has.
type scrapes struct {
	gatherer prometheus.Gatherer
	awaited  atomic.Bool
	served   chan struct{}
}

func newScrapes(gatherer prometheus.Gatherer) *scrapes {
	return &scrapes{gatherer: gatherer, served: make(chan struct{}, 1)}
}

func (s *scrapes) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// A scrape that began before the wait did may hold values that are not final.
	final := s.awaited.Load() && r.Method == http.MethodGet

	promhttp.HandlerFor(s.gatherer, promhttp.HandlerOpts{
		// One broken collector must not hide who leads.
		ErrorHandling: promhttp.ContinueOnError,
		ErrorLog:      log.New(scrapeLog{r.Context()}, "", 0),
	}).ServeHTTP(w, r)

	if final && r.Context().Err() == nil {
		select {
		case s.served <- struct{}{}:
		default:
		}
	}
}

func (s *scrapes) awaitNext(ctx context.Context, patience time.Duration) {
	logger := klog.FromContext(ctx)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()

	s.awaited.Store(true)
	logger.Info("Waiting for a final scrape", "for", patience)
	select {
	case <-s.served:
		logger.Info("Final scrape served")
	case <-ctx.Done():
		logger.Info("No final scrape came")
	}
}

// scrapeLog takes promhttp's lines, except those that only say a client has gone.
type scrapeLog struct{ request context.Context }

func (l scrapeLog) Write(line []byte) (int, error) {
	if l.request.Err() != nil {
		return len(line), nil
	}
	return errorLog{klog.FromContext(l.request)}.Write(line)
}
