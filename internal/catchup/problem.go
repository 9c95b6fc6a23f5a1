package catchup

import (
	"cmp"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/scope"
)

// A problem is why some requests for an informer are failing. It is logged when
// its reason changes, and shows in the runner's status until it is cleared.
type problem struct {
	informer *Informer
	message  string

	mu       sync.Mutex
	current  failure
	withdraw func()
}

// A failure is the latest of a run of errors.
type failure struct {
	err error
	// failingSince is when the run began. first and last are the times of its
	// errors that have the same reason as err.
	failingSince, first, last time.Time
}

func (p *problem) set(err error) {
	ctx, reason := p.informer.logContext(), answerOf(err).reason()
	report := scope.CacheProblem{Resource: p.informer.resourceName(), Reason: reason, Err: err}

	p.mu.Lock()
	if ctx.Err() != nil { // the informer is no longer followed, so nothing would clear it
		p.mu.Unlock()
		return
	}
	isNew := p.current.err == nil || answerOf(p.current.err).reason() != reason
	if p.current.err, p.current.last = err, time.Now(); isNew {
		p.current.first = p.current.last
		p.current.failingSince = cmp.Or(p.current.failingSince, p.current.last)
	}
	if p.withdraw != nil {
		defer p.withdraw()
	}
	p.withdraw = scope.ReportCache(ctx, report)
	p.mu.Unlock()

	if isNew {
		klog.FromContext(ctx).Info(p.message, "resource", p.informer.String(), "err", err)
	}
}

func (p *problem) clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.withdraw != nil {
		p.withdraw()
	}
	p.current, p.withdraw = failure{}, nil
}

func (p *problem) get() failure {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.current
}
