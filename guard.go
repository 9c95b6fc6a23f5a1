package stepdown

import (
	"context"
	"net/http"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/apirequest"
	"github.com/stepdown/stepdown/internal/bypass"
	"github.com/stepdown/stepdown/internal/scope"
)

// Guard returns a copy of cfg whose clients can write only while this process is the
// leader. [Operator.Config] is guarded already, so use Guard for any other config: that
// of a second cluster, or one that impersonates. If leader election is off, Guard
// refuses nothing.
func (op *Operator) Guard(cfg *rest.Config) *rest.Config {
	switch elector := op.elector.(type) {
	case nil:
		return bypass.Exempt(cfg)
	case interface {
		Guard(*rest.Config) *rest.Config
	}:
		return elector.Guard(cfg)
	}

	// This elector has no guard of its own, so each write is guarded as a side effect.
	cfg = rest.CopyConfig(cfg)
	prefix := apirequest.Prefix(cfg)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return writeGuard{next, op.GuardHTTP(next), prefix} })
	return cfg
}

type writeGuard struct {
	next, guarded http.RoundTripper
	prefix        string
}

// WrappedRoundTripper lets client-go reach the transport to close connections.
func (g writeGuard) WrappedRoundTripper() http.RoundTripper { return g.next }

func (g writeGuard) RoundTrip(req *http.Request) (*http.Response, error) {
	bypass.Expect(req)
	if apirequest.Parse(req, g.prefix).Effect == apirequest.Harmless {
		return g.next.RoundTrip(req)
	}
	return g.guarded.RoundTrip(req)
}

func newBypassCounter() prometheus.Counter {
	return prometheus.NewCounter(prometheus.CounterOpts{
		Name: "stepdown_unguarded_writes_total", Help: "Writes by clients that were made from none of the Operator's configs.",
	})
}

// watchBypasses reports the writes that go around the guard, until stop is called. Such a
// client can write after the release, so it also counts as work that cannot be stopped.
func (op *Operator) watchBypasses(ctx context.Context) (stop func()) {
	if op.elector == nil {
		return func() {}
	}
	bypass.Install() // again, if the program has replaced the hooks since New
	var once sync.Once
	return bypass.Watch(func(write apirequest.Info) {
		op.bypasses.Inc()
		once.Do(func() {
			scope.From(ctx).ReleaseLast("a client has written without the guard")
			go klog.FromContext(ctx).Info("Warning: a write went around the guard, so two replicas could make it at once. "+
				"Make its client from the Operator's or the manager's config, or pass its config through Operator.Guard. "+
				"If any replica may make it, use the unguarded config", "request", write.String())
		})
	})
}

// logElection says so if the election protects less than usual.
func (op *Operator) logElection(logger klog.Logger) {
	switch {
	case op.elector == nil:
		logger.Info("Leader election is off, so only one replica may run")
	case op.Elector == nil:
		logger.Info("Warning: the elector does not embed a lease.Elector, so writes get no deadline, and Operator.Elector is nil and guards nothing: guard other configs with Operator.Guard")
	}
}
