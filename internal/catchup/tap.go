package catchup

import (
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	firstRetry = 50 * time.Millisecond
	lastRetry  = time.Second
	// maxRetryAfter is the reflector's own longest pause.
	maxRetryAfter = 30 * time.Second
)

// Tap returns a copy of cfg that shows the requests of an [Informer] to it, and
// leaves all others alone.
func Tap(cfg *rest.Config) *rest.Config {
	// Lists need a client of their own, since credentials are added above the tap
	// and would go stale if they were copied from a request.
	plain := rest.CopyConfig(cfg)
	plain.Timeout = 0
	if plain.UserAgent == "" {
		plain.UserAgent = rest.DefaultKubernetesUserAgent()
	}
	client := sync.OnceValues(func() (*http.Client, error) { return rest.HTTPClientFor(plain) })

	cfg = rest.CopyConfig(cfg)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return &tap{next, client} })
	return cfg
}

type tap struct {
	next   http.RoundTripper
	client func() (*http.Client, error)
}

// WrappedRoundTripper lets client-go reach the transport to close connections.
func (t *tap) WrappedRoundTripper() http.RoundTripper { return t.next }

// RoundTrip sees an informer through an outage itself. The reflector would back
// off for up to a minute, and sleep through its cancellation while it did.
func (t *tap) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	informer, ok := ctx.Value(informerKey{}).(*Informer)
	if !ok || req.Method != http.MethodGet {
		return t.next.RoundTrip(req)
	}
	if informer.endpoint.Load() == nil {
		informer.endpoint.Store(newListEndpoint(t.client, req.URL))
	}

	for backoff, first := newBackoff(0.5), true; ; first = false {
		informer.resting.Store(false)
		resp, err := t.next.RoundTrip(req)
		pause := backoff.Step()
		switch {
		case ctx.Err() != nil:
			return resp, err
		case err != nil:
		case unavailable(resp.StatusCode):
			pause = max(pause, retryAfter(resp))
			err = refusal(resp)
		default:
			informer.fed.CompareAndSwap(false, resp.StatusCode == http.StatusOK)
			return resp, nil
		}

		informer.resting.Store(true)
		if informer.problem.Store(&err); first {
			klog.FromContext(ctx).Info("Warning: an informer's request failed, and will be retried", "resource", informer.String(), "err", err)
		}
		if !sleep.For(ctx, pause) {
			return nil, ctx.Err()
		}
	}
}

func newBackoff(jitter float64) wait.Backoff {
	return wait.Backoff{Duration: firstRetry, Factor: 2, Jitter: jitter, Steps: math.MaxInt, Cap: lastRetry}
}

func unavailable(status int) bool {
	return status == http.StatusTooManyRequests || status == http.StatusBadGateway || status == http.StatusServiceUnavailable
}

func retryAfter(resp *http.Response) time.Duration {
	seconds, _ := strconv.ParseUint(resp.Header.Get("Retry-After"), 10, 16)
	return min(time.Duration(seconds)*time.Second, maxRetryAfter)
}

// refusal turns an answer that is no use into an error, and closes it.
func refusal(resp *http.Response) error {
	_, _ = io.CopyN(io.Discard, resp.Body, 4096) // so that the connection can be reused
	_ = resp.Body.Close()
	return fmt.Errorf("the server answered %d %s", resp.StatusCode, http.StatusText(resp.StatusCode))
}
