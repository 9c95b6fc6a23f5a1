package lease

import (
	"context"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lease/internal/driver"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/statedir"
)

// freeingTimeout is how long Close waits for a dead predecessor's locks to be freed.
const freeingTimeout = time.Second

// A preparation is the work that FreePredecessor has begun in the background.
type preparation struct {
	cancel context.CancelFunc
	done   chan struct{}
}

// FreePredecessor frees the Lease if the state directory proves that its holder is dead,
// so that a standby can take over while this process is still starting. It works in the
// background, ignores the cancellation of ctx, and never takes the Lease itself.
//
// A lifecycle.Runner calls it before anything else. Without one, call it before the first
// Campaign, as early as you can, and call Close even if you never campaign. If it is not
// called, the first Campaign does the same work.
func (e *Elector) FreePredecessor(ctx context.Context) {
	e.refusals.setFallback(e.logger(ctx)) // a write can be refused before the first campaign
	if e.opts.StateDir == "" || e.closing.Err() != nil || e.preparation.Load() != nil || e.stateDirOpened {
		return
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	p := &preparation{cancel: cancel, done: make(chan struct{})}
	e.preparation.Store(p)
	go func() {
		defer close(p.done)
		defer cancel()
		if e.openStateDir(e.logger(ctx)); len(e.dead.Identities) > 0 {
			_ = e.start(ctx) // Campaign tries again, and reports the error
		}
	}()
}

func (e *Elector) openStateDir(logger klog.Logger) {
	if !e.stateDirOpened {
		e.stateDirOpened = true
		e.stateDir = statedir.Open(logger, e.opts.StateDir, e.opts.Namespace, e.opts.Name)
		e.dead = election.Dead{Identities: e.stateDir.Predecessors(), ProvedAt: time.Now()}
	}
}

// endPreparation interrupts the preparation, and waits for it to return. If it has
// started the election, that goes on freeing the locks.
func (e *Elector) endPreparation(ctx context.Context) error {
	p := e.preparation.Load()
	if p == nil {
		return nil
	}
	p.cancel()
	select {
	case <-p.done:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// awaitFreed gives a process that fails just after its start the time to free its
// predecessor's locks, and then ends the preparation.
func (e *Elector) awaitFreed(ctx context.Context) {
	p := e.preparation.Load()
	if p == nil {
		return
	}
	defer p.cancel()
	ctx, cancel := context.WithTimeout(ctx, freeingTimeout)
	defer cancel()
	select {
	case <-p.done:
		e.driver.Await(ctx, func(s driver.State) bool { return !s.FreeingLocks() })
	case <-ctx.Done():
	}
}
