package tap

import (
	"sync"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/scope"
)

// A problem is why some requests for an informer are failing. It is logged when its
// reason changes, and shows in the Runner's status until it is cleared.
type problem struct {
	message string

	mu       sync.Mutex
	err      error
	withdraw func()
}

func (p *problem) set(s *Stream, failures streak) {
	if failures.count == 1 && AnswerOf(failures.err).isThrottling() {
		return // that is how a healthy server asks for less
	}
	ctx, e, err := s.context(), s.endpoint.Load(), failures.err
	report := scope.CacheProblem{Resource: e.Resource.GroupResource().String(), Reason: AnswerOf(err).reason(), Err: err}

	p.mu.Lock()
	if ctx.Err() != nil { // the informer is no longer followed, so nothing would clear it
		p.mu.Unlock()
		return
	}
	isNew := p.err == nil || AnswerOf(p.err).reason() != report.Reason
	if p.withdraw != nil {
		defer p.withdraw() // after the new report, so that the status shows no gap
	}
	p.err, p.withdraw = err, scope.ReportCache(ctx, report)
	p.mu.Unlock()

	if isNew {
		klog.FromContext(ctx).Info(p.message, "resource", e.String(), "err", err)
	}
}

func (p *problem) clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.withdraw != nil {
		p.withdraw()
	}
	p.err, p.withdraw = nil, nil
}

func (p *problem) get() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err
}
