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

// metricsHandler serves /metrics, and lets a shutdown wait for one last scrape.
type metricsHandler struct {
	gatherer  prometheus.Gatherer
	customize func(*promhttp.HandlerOpts) // may be nil
	waiting   atomic.Bool                 // true once waitForScrape has been called
	served    chan struct{}
}

func newMetricsHandler(gatherer prometheus.Gatherer, customize func(*promhttp.HandlerOpts)) *metricsHandler {
	return &metricsHandler{gatherer: gatherer, customize: customize, served: make(chan struct{}, 1)}
}

func (s *metricsHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// Only a scrape that starts after the wait has begun is sure to see the final
	// values.
	final := s.waiting.Load() && r.Method == http.MethodGet

	opts := promhttp.HandlerOpts{
		// Serve the other metrics if one collector fails, so that it is still visible
		// which replica leads.
		ErrorHandling: promhttp.ContinueOnError,
		ErrorLog:      log.New(scrapeLog{r.Context()}, "", 0),
	}
	if s.customize != nil {
		s.customize(&opts)
	}
	promhttp.HandlerFor(s.gatherer, opts).ServeHTTP(w, r)

	if final && r.Context().Err() == nil {
		select {
		case s.served <- struct{}{}:
		default:
		}
	}
}

func (s *metricsHandler) waitForScrape(ctx context.Context, timeout time.Duration) {
	logger := klog.FromContext(ctx)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	s.waiting.Store(true)
	logger.Info("Waiting for a final scrape", "for", timeout)
	select {
	case <-s.served:
		logger.Info("Final scrape served")
	case <-ctx.Done():
		logger.Info("No final scrape came")
	}
}

// scrapeLog forwards promhttp's errors to the log, unless the client has
// disconnected, which would be their cause.
type scrapeLog struct{ request context.Context }

func (l scrapeLog) Write(line []byte) (int, error) {
	if l.request.Err() != nil {
		return len(line), nil
	}
	return errorLog{klog.FromContext(l.request)}.Write(line)
}
