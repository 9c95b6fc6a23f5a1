package catchup

import (
	"context"
	"errors"
	"time"

	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/scope"
)

// Wrap follows an informer that has not been started.
func Wrap(informer cache.SharedIndexInformer) *Informer {
	i := newInformer(informer)
	i.startsCurrent = true
	_ = informer.SetWatchErrorHandlerWithContext(i.reflectorFailed) // fails only if it has been started
	return i
}

// noteTerm starts a check, and pauses reads, if a term has begun since the last call.
func (i *Informer) noteTerm() {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.ctx == nil {
		return
	}
	if win := scope.From(i.ctx).Win(); win != nil && win != i.win {
		if i.win = win; i.startCheckLocked(newRound(i.ctx)) != nil {
			i.lastCatchUp.Store(&catchUpStart{time.Now(), i.storeVersion()})
			i.pauseReads()
			i.Hurry()
		}
	}
}

func (i *Informer) awaitSynced(ctx context.Context) error {
	for _, done := range []<-chan struct{}{i.started, i.HasSyncedChecker().Done()} {
		select {
		case <-done:
		case <-ctx.Done():
			return Interrupted(ctx, Unsynced([]*Informer{i}))
		}
	}
	if i.stream.currentEndpoint() == nil && scope.HasElection(i.logContext()) {
		return errUntapped
	}
	i.noteTerm()
	return nil
}

// Await returns nil once the store is proved for the present term.
func (i *Informer) Await(ctx context.Context) error {
	if err := i.awaitSynced(ctx); err != nil {
		return err
	}
	if l := i.behind.Load(); l != nil {
		select {
		case <-l.over:
		case <-ctx.Done():
			return Interrupted(ctx, i.Problem())
		}
	}
	if i.IsStopped() {
		return errors.New("the informer has stopped")
	}
	return nil
}

// BeforeRead is Await, but fails if the server refuses the resource.
func (i *Informer) BeforeRead(ctx context.Context) error {
	if err := i.awaitSynced(ctx); err != nil {
		return err
	}
	return i.AwaitCurrent(ctx)
}

// HasOwnProblem reports whether the trouble is with the informer's own resource.
func (i *Informer) HasOwnProblem() bool {
	return i.hasOwnProblem() || !i.HasSynced() && i.stream.silentFor() >= silentListLimit
}

// Namespace is empty for all namespaces, and until the tap has seen a request.
func (i *Informer) Namespace() (namespace string) {
	if e := i.stream.currentEndpoint(); e != nil {
		_, namespace = resourceOf(&e.url)
	}
	return namespace
}
