// Package workers processes a work queue with a pool of named goroutines.
package workers

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// Run calls handle for the items in queue, on n goroutines named worker-0,
// worker-1 and so on, until ctx ends. ctx must come from a [lifecycle.Runner].
//
// handle receives the [lifecycle.Finishing] context, so the items in progress are
// completed during a shutdown. Run does not wait for items that are still queued,
// because the next leader queues them again from its own cache. If handle fails or
// panics, Run logs that with the item, and requeues the item with backoff.
// An item that takes too long is reported as stuck: see [lifecycle.Track].
//
// Run shuts queue down, and returns when every worker has stopped. A loop that
// can run again in a later term must therefore create a new queue each time. To
// run two pools in one loop, start each with [lifecycle.Go] so that their workers
// have different names.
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
			// Use the worker's context here. It always ends with the stage, even if the
			// caller passed Run a context that does not.
			defer context.AfterFunc(ctx, queue.ShutDown)()
			for processNext(ctx, queue, handle) {
			}
			return nil
		})
	}
	for _, done := range collected {
		<-done
	}
	return nil
}

// processNext handles one item. It returns false if the worker should stop.
func processNext[T comparable](ctx context.Context, queue workqueue.TypedRateLimitingInterface[T], handle func(context.Context, T) error) bool {
	item, shutDown := queue.Get()
	if shutDown {
		return false
	}
	defer queue.Done(item)
	if ctx.Err() != nil {
		return false
	}

	name := describe(item)
	ctx = klog.NewContext(ctx, klog.FromContext(ctx).WithValues("item", name))
	defer lifecycle.Track(ctx, name)()
	switch err := callHandler(lifecycle.Finishing(ctx), handle, item); {
	case err == nil:
		queue.Forget(item)
	case ctx.Err() != nil:
		klog.FromContext(ctx).Info("Leaving an item unfinished", "err", err)
	default:
		klog.FromContext(ctx).Error(err, "Item failed and is queued again")
		queue.AddRateLimited(item)
	}
	return true
}

// callHandler turns a panic into an error. An item that causes one would otherwise end
// each replica in turn, as soon as it became the leader.
func callHandler[T comparable](ctx context.Context, handle func(context.Context, T) error, item T) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v", value)
			for _, report := range utilruntime.PanicHandlers { // the default one logs the stack
				report(ctx, value)
			}
		}
	}()
	return handle(ctx, item)
}

// describe names an item. It does not print what a pointer points to, which may
// be large or secret, or may be changing in another goroutine.
func describe[T comparable](item T) string {
	if object, ok := any(item).(klog.KMetadata); ok {
		return klog.KObj(object).String()
	}
	if reflect.ValueOf(item).Kind() == reflect.Pointer {
		return fmt.Sprintf("%T", item)
	}
	return fmt.Sprint(item)
}
