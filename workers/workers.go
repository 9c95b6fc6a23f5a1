// Package workers runs named workers on a work queue.
package workers

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// Run handles the items of queue on n goroutines, named worker-0 and up, until
// ctx ends. ctx must come from a [lifecycle.Runner].
//
// handle is given the [lifecycle.Finishing] context, so the items in hand are
// finished. Those still queued are not: the next leader finds them for itself.
// An item whose handler fails is logged and queued again with backoff.
//
// Run shuts queue down, and returns once every worker has been collected. A
// loop that may run again, under rejoin, makes a new queue each time. To
// run two pools in one loop, give each its own name with [lifecycle.Go].
func Run[T comparable](ctx context.Context, queue workqueue.TypedRateLimitingInterface[T], n int, handle func(context.Context, T) error) error {
	defer queue.ShutDown()
	switch {
	case n < 1:
		return fmt.Errorf("cannot run %d workers: ask for at least one", n)
	case queue.ShuttingDown() && ctx.Err() == nil:
		return errors.New("the queue has been shut down: make a new one for each term")
	}

	collected := make([]<-chan struct{}, n)
	for i := range collected {
		collected[i] = lifecycle.Go(ctx, fmt.Sprintf("worker-%d", i), func(ctx context.Context) error {
			// A worker's context ends with its stage, even if Run's does not.
			defer context.AfterFunc(ctx, queue.ShutDown)()
			for next(ctx, queue, handle) {
			}
			return nil
		})
	}
	for _, done := range collected {
		<-done
	}
	return nil
}

// next handles one item, and reports whether the worker should go on.
func next[T comparable](ctx context.Context, queue workqueue.TypedRateLimitingInterface[T], handle func(context.Context, T) error) bool {
	item, shutDown := queue.Get()
	if shutDown {
		return false
	}
	defer queue.Done(item)
	if ctx.Err() != nil {
		return false
	}

	switch err := handle(lifecycle.Finishing(ctx), item); {
	case err == nil:
		queue.Forget(item)
	case ctx.Err() != nil:
		klog.FromContext(ctx).Info("Leaving an item unfinished", "item", item, "err", err)
	default:
		klog.FromContext(ctx).Error(err, "Item failed and is queued again", "item", item)
		queue.AddRateLimited(item)
	}
	return true
}
