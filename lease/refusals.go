package lease

import (
	"context"
	"fmt"
	"sync"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/apirequest"
	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/driver"
	"github.com/stepdown/stepdown/lifecycle"
)

// maxRefusalKinds bounds how many kinds of refused write are remembered and logged.
const maxRefusalKinds = 256

// A RefusedError is a write that the guard did not send. Find it with errors.As.
type RefusedError struct {
	// Lease is the namespace and name of the guarding Lease.
	Lease string
	// Reason says why this process may not write.
	Reason string
}

// Error names the Lease, the reason, and the way around the guard.
func (e *RefusedError) Error() string {
	return fmt.Sprintf("write refused by the guard of Lease %s: %s (a write that needs no Lease can use Operator.UnguardedConfig, or the manager's Unguarded())", e.Lease, e.Reason)
}

// Unwrap makes the error a [lifecycle.ErrNotLeading], like that of a refused side effect.
func (e *RefusedError) Unwrap() error { return lifecycle.ErrNotLeading }

// refusalAdvice returns the log message for a refusal that points to a mistake in the
// program. It returns "" for one that is expected, such as just after a lost Lease.
func refusalAdvice(s driver.State) string {
	switch last := s.LastTerm(); {
	case last == nil:
		return "Warning: a standby tried to write. Move the write into a write loop. If it must run on every replica, give it an unguarded config, or set WriteBeforeFirstTerm in the lease options"
	case s.Campaigning():
		return "Warning: a standby tried to write. Move the write into a write loop. If it must run on every replica, give it an unguarded config"
	case last.ReleaseRequested() && !last.Lost():
		return "Warning: a write was refused because it came after every write loop had returned. Make each loop wait for the goroutines that it starts"
	default:
		return ""
	}
}

// A refusalLog logs the first refusal of each kind. Libraries often retry or drop the
// error, so without it a refused write would be hard to find.
type refusalLog struct {
	mu     sync.Mutex
	logged map[[2]string]bool
	// fallback is the campaign's logger, for a request whose context has none.
	fallback klog.Logger
}

func (l *refusalLog) setFallback(logger klog.Logger) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.fallback = logger
}

func (l *refusalLog) log(ctx context.Context, logger klog.Logger, advice string, request apirequest.Info) {
	l.mu.Lock()
	defer l.mu.Unlock()
	key := [2]string{advice, clip.Name(request.Kind())}
	if advice == "" || l.logged[key] || len(l.logged) >= maxRefusalKinds {
		return
	}
	if l.logged == nil {
		l.logged = map[[2]string]bool{}
	}
	l.logged[key] = true
	if _, err := logr.FromContext(ctx); err != nil && !l.fallback.IsZero() {
		logger = l.fallback
	}
	logger.Info(advice, "request", clip.Message(request.String()))
}
