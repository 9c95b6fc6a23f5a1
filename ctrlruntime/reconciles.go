package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	goruntime "runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	// reconcileGrace is how long a reconcile keeps its context after its controller has
	// been asked to stop. It fits into kubebuilder's grace period of ten seconds, with
	// time left to clean up and to release the Lease.
	reconcileGrace = 5 * time.Second

	// drainPoll is how often a controller that is stopping looks at its workers.
	drainPoll = time.Millisecond
)

// A workerView returns the items that a controller's workers are reconciling. seen is
// false if it cannot tell.
type workerView func() (items []string, seen bool)

// runGracefully calls start, and stops it in three steps when ctx ends:
//
//  1. The workers take no new item.
//  2. The reconciles that have begun get the grace to finish.
//  3. The controller's own context is cancelled, and with it any that are left.
//
// A cancelled reconcile returns, but a call that it made to another system may well go
// on. So the third step is reported as work that was cut off.
func (c *controller) runGracefully(ctx context.Context, start func(context.Context) error, policy *releasePolicy) error {
	working, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	defer cancel(nil)
	var view workerView
	if reconciler := c.reconciler(); reconciler != nil {
		view = c.wrapReconciler(ctx, reconciler, policy)
	} else {
		view = c.watchQueue(ctx)
	}

	defer context.AfterFunc(ctx, func() {
		// The guard lets a write run on if the cause is the Runner's own.
		defer cancel(context.Cause(ctx))

		// Finishing ends at once if the Lease is lost.
		grace, endGrace := context.WithTimeout(lifecycle.Finishing(ctx), policy.grace)
		defer endGrace()
		items, seen := view()
		for len(items) > 0 && sleep.For(grace, drainPoll) {
			items, seen = view()
		}
		if !seen {
			policy.cutOff(ctx, fmt.Sprintf("controller %s, whose reconciles cannot be seen", c.name))
		}
		for _, item := range items {
			klog.FromContext(ctx).Info("Cancelling a reconcile that has not finished in time", "item", item)
			policy.cutOff(ctx, c.describe(item))
		}
		// A reconcile may have handed its call to a goroutine, which the cancellation or the
		// exit will cut off. That may end it, so the search has to come first.
		if len(items) == 0 && !policy.cancelSuffices {
			if stray := scope.From(ctx).StrayOfWork(ctx); stray != "" {
				policy.cutOff(ctx, stray)
			}
		}
	})()
	return start(working)
}

func (c *controller) describe(item string) string {
	return fmt.Sprintf("the reconcile of %s in controller %s", item, c.name)
}

// wrapReconciler is for the usual controller, whose requests are reconcile.Request. It
// also has the Runner report a reconcile that takes too long.
func (c *controller) wrapReconciler(ctx context.Context, reconciler *reconcile.Reconciler, policy *releasePolicy) workerView {
	var (
		mu     sync.Mutex
		active []string
	)
	// A worker is either refused, or seen by every view from after the end of ctx.
	admit := func(item string) bool {
		mu.Lock()
		defer mu.Unlock()
		if ctx.Err() != nil {
			return false
		}
		active = append(active, item)
		return true
	}
	finish := func(item string) {
		mu.Lock()
		defer mu.Unlock()
		n := slices.Index(active, item)
		active = slices.Delete(active, n, n+1)
	}

	inner := *reconciler
	*reconciler = reconcile.Func(func(reconcileCtx context.Context, req reconcile.Request) (reconcile.Result, error) {
		item := req.String()
		if !admit(item) {
			// The next leader starts from a full list, so the item can be dropped. The wait
			// keeps this worker from dropping the whole queue, and counting that as work.
			<-reconcileCtx.Done()
			return reconcile.Result{}, nil
		}
		defer finish(item)
		reconcileCtx = scope.NewItem(reconcileCtx) // so that lifecycle.MayTake finds this one
		defer lifecycle.Track(reconcileCtx, item)()
		result, err := inner.Reconcile(reconcileCtx, req)
		if errors.Is(reconcileCtx.Err(), context.DeadlineExceeded) || policy.brokeOff(err) {
			// ReconciliationTimeout has cut it off, or it has given up on a call by itself. That
			// matters if a handover follows soon.
			policy.cutOff(ctx, c.describe(item))
		}
		return result, err
	})
	return func() ([]string, bool) {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(active), true
	}
}

// watchQueue is for a controller with a request type of its own. Go cannot make a
// reconciler for a type that it learns of only at run time, but it can make a function.
// So this wraps the one that a worker calls for its logger just before each reconcile,
// and asks the queue which items it has handed out.
func (c *controller) watchQueue(ctx context.Context) workerView {
	var began atomic.Bool
	hooked := c.beforeEachReconcile(func() {
		began.Store(true)
		if ctx.Err() != nil {
			// The function has no way to refuse the item, so it ends the worker. The worker's
			// deferred calls give the item back, and tell the controller that it has gone.
			goruntime.Goexit()
		}
	})
	return func() ([]string, bool) {
		if !began.Load() { // and there may be no queue yet
			return nil, hooked
		}
		return c.itemsInProgress()
	}
}
