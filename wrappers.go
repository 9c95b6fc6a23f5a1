package stepdown

import (
	"fmt"
	"net/http"
	"sync/atomic"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/lifecycle"
)

// A wrapperCheck finds out whether a config still has our transport wrappers. They
// are all chained in its WrapTransport field, so one assignment removes them
// without a trace. Go cannot compare functions, so we add a marker to the chain,
// and later call the chain to see whether the marker runs.
type wrapperCheck struct {
	calls atomic.Int64
}

// probeTransport is what verify has the chain wrap. It is never used.
type probeTransport struct{ http.RoundTripper }

// hideProbe keeps the probe from the wrappers that cfg has so far. Those are the
// program's, which may hold on to the transport that they were given last.
func hideProbe(cfg *rest.Config) {
	if wrap := cfg.WrapTransport; wrap != nil {
		cfg.WrapTransport = func(next http.RoundTripper) http.RoundTripper {
			if _, isProbe := next.(probeTransport); isProbe {
				return next
			}
			return wrap(next)
		}
	}
}

func (c *wrapperCheck) mark(cfg *rest.Config) *rest.Config {
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper {
		c.calls.Add(1)
		return next
	})
	return cfg
}

func (c *wrapperCheck) verify(cfg *rest.Config) error {
	before := c.calls.Load()
	if cfg != nil && cfg.WrapTransport != nil {
		cfg.WrapTransport(probeTransport{})
	}
	if c.calls.Load() == before {
		return fmt.Errorf("%w: Operator.Config or its WrapTransport was replaced, so writes would not be guarded and informers could not catch up: "+
			"add a wrapper with Config.Wrap instead, or pass your own config in Options.Config", lifecycle.ErrUsage)
	}
	return nil
}
