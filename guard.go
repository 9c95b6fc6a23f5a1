package stepdown

import (
	"errors"
	"net/http"

	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/apirequest"
)

// Guard returns a copy of cfg whose clients can write only while this process is the
// leader. [Operator.Config] is guarded already, so use Guard for any other config: that
// of a second cluster, or one that impersonates. If leader election is off, Guard
// refuses nothing.
func (op *Operator) Guard(cfg *rest.Config) *rest.Config {
	switch elector := op.elector.(type) {
	case nil:
		return rest.CopyConfig(cfg)
	case interface {
		Guard(*rest.Config) *rest.Config
	}:
		return elector.Guard(cfg)
	}

	// This elector has no guard of its own, so each write is guarded as a side effect.
	cfg = rest.CopyConfig(cfg)
	prefix := apirequest.Prefix(cfg)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return writeGuard{next, op, prefix} })
	return cfg
}

type writeGuard struct {
	next   http.RoundTripper
	op     *Operator
	prefix string
}

// WrappedRoundTripper lets client-go reach the transport to close connections.
func (g writeGuard) WrappedRoundTripper() http.RoundTripper { return g.next }

func (g writeGuard) RoundTrip(req *http.Request) (*http.Response, error) {
	if apirequest.Parse(req, g.prefix).Effect != apirequest.Harmless && g.op.Status().Phase != "leading" {
		return nil, errors.New("not leading")
	}
	return g.next.RoundTrip(req)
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
