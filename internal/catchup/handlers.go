package catchup

import (
	"context"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"sync"
	"time"
	"weak"

	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

// handlerStallLimit is how long a [Set] waits for a handler that handles nothing.
// Such a handler may be waiting for a resource that is in trouble.
const handlerStallLimit = 10 * time.Second

// AddEventHandlerWithOptions adds a handler that a Set's catch-ups wait for.
func (i *Informer) AddEventHandlerWithOptions(handler cache.ResourceEventHandler, options cache.HandlerOptions) (cache.ResourceEventHandlerRegistration, error) {
	if i.set == nil {
		return i.SharedIndexInformer.AddEventHandlerWithOptions(handler, options)
	}
	return Track(i.SharedIndexInformer).AddEventHandlerWithOptions(handler, options)
}

// RemoveEventHandler also ends any wait for the handler.
func (i *Informer) RemoveEventHandler(registration cache.ResourceEventHandlerRegistration) error {
	return Track(i.SharedIndexInformer).RemoveEventHandler(registration)
}

// Track returns a wrapper of informer whose event handlers [All] waits for.
func Track(informer cache.SharedIndexInformer) cache.SharedIndexInformer { return tracking{informer} }

type tracking struct{ cache.SharedIndexInformer }

// tracked finds handlers by their informer's store. A factory hands out its informers
// unwrapped, so the store is all that it has in common with the result of [Track].
// The pointers are weak, because only the informer should keep a handler alive.
var tracked = struct {
	sync.Mutex
	byStore map[cache.Store][]weak.Pointer[trackedHandler]
}{byStore: map[cache.Store][]weak.Pointer[trackedHandler]{}}

// handlersOf returns the tracked handlers of a store, and forgets those that are gone.
func handlersOf(store cache.Store) (handlers []*trackedHandler) {
	tracked.Lock()
	defer tracked.Unlock()
	tracked.byStore[store] = slices.DeleteFunc(tracked.byStore[store], func(p weak.Pointer[trackedHandler]) bool {
		h := p.Value()
		if h != nil {
			handlers = append(handlers, h)
		}
		return h == nil
	})
	if len(handlers) == 0 {
		delete(tracked.byStore, store)
	}
	return handlers
}

func (t tracking) AddEventHandler(handler cache.ResourceEventHandler) (cache.ResourceEventHandlerRegistration, error) {
	return t.AddEventHandlerWithOptions(handler, cache.HandlerOptions{})
}

func (t tracking) AddEventHandlerWithResyncPeriod(handler cache.ResourceEventHandler, period time.Duration) (cache.ResourceEventHandlerRegistration, error) {
	return t.AddEventHandlerWithOptions(handler, cache.HandlerOptions{ResyncPeriod: &period})
}

func (t tracking) AddEventHandlerWithOptions(handler cache.ResourceEventHandler, options cache.HandlerOptions) (cache.ResourceEventHandlerRegistration, error) {
	h, store := &trackedHandler{handler: handler, seen: map[cache.ObjectName]string{}}, cache.Store(t.GetStore())
	registration, err := t.SharedIndexInformer.AddEventHandlerWithOptions(h, options)
	if err != nil {
		return nil, err
	}
	h.registration = registration
	runtime.AddCleanup(h, func(store cache.Store) { handlersOf(store) }, store)

	tracked.Lock()
	defer tracked.Unlock()
	tracked.byStore[store] = append(tracked.byStore[store], weak.Make(h))
	return registration, nil
}

// RemoveEventHandler also ends any wait for the handler.
func (t tracking) RemoveEventHandler(registration cache.ResourceEventHandlerRegistration) error {
	for _, h := range handlersOf(t.GetStore()) {
		if h.registration == registration {
			h.remove()
		}
	}
	return t.SharedIndexInformer.RemoveEventHandler(registration)
}

// awaitHandlers returns once each tracked handler has handled what is in the store now.
func (i *Informer) awaitHandlers(ctx context.Context) error {
	handlers := handlersOf(i.GetStore())
	for _, h := range handlers {
		h.expect(i.GetStore())
	}

	logger := klog.FromContext(ctx)
	for _, h := range handlers {
		left, movedAt, remindedAt := h.left(), time.Now(), time.Now()
		reason := func() error { return fmt.Errorf("its event handler %T has yet to handle %d objects", h.handler, left) }
		done := poll(ctx, func() bool {
			if now := h.left(); now != left {
				left, movedAt = now, time.Now()
			}
			if i.set != nil && time.Since(movedAt) >= handlerStallLimit {
				logger.Error(reason(), "Going on without an event handler that is stuck", "resource", i.String())
				return true
			}
			if time.Since(remindedAt) >= reminderInterval {
				remindedAt = time.Now()
				logger.Info("Waiting for the cache to catch up", "resource", i.String(), "reason", reason())
			}
			return left == 0 || i.IsStopped()
		})
		if !done {
			return Interrupted(ctx, reason())
		}
	}
	return nil
}

// A trackedHandler remembers which version of each object its handler has handled.
//
// client-go queues events separately for each handler, and can say only whether a
// handler has seen the first list. Versions alone do not tell either: a later list
// is not delivered in their order, and a deletion leaves no version in the store.
type trackedHandler struct {
	handler      cache.ResourceEventHandler
	registration cache.ResourceEventHandlerRegistration

	mu   sync.Mutex
	seen map[cache.ObjectName]string // nil once the handler has been removed
	// expected holds the events that a catch-up is waiting for.
	expected map[cache.ObjectName]objectState
}

// An objectState is the zero value for an object that does not exist.
type objectState struct {
	exists  bool
	version string
}

func (h *trackedHandler) OnAdd(object any, isInInitialList bool) {
	h.handler.OnAdd(object, isInInitialList)
	h.handled(object, objectState{true, versionOf(object)})
}

func (h *trackedHandler) OnUpdate(old, object any) {
	h.handler.OnUpdate(old, object)
	h.handled(object, objectState{true, versionOf(object)})
}

func (h *trackedHandler) OnDelete(object any) {
	h.handler.OnDelete(object)
	h.handled(object, objectState{})
}

func (h *trackedHandler) handled(object any, state objectState) {
	name, err := cache.DeletionHandlingObjectToName(object)
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case err != nil || h.seen == nil:
		return
	case state.exists:
		h.seen[name] = state.version
	default:
		delete(h.seen, name)
	}
	if h.expected[name] == state {
		delete(h.expected, name)
	}
}

// expect notes how store differs from what the handler has seen. The handler is
// never ahead of its store, so it has an event on the way for each difference.
func (h *trackedHandler) expect(store cache.Store) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.seen == nil {
		return
	}
	h.expected = map[cache.ObjectName]objectState{}
	objects, stillStored := store.List(), 0
	for _, object := range objects {
		name, err := cache.ObjectToName(object)
		seen, ok := h.seen[name]
		if ok {
			stillStored++
		}
		if err == nil && (!ok || seen != versionOf(object)) {
			h.expected[name] = objectState{true, versionOf(object)}
		}
	}
	if stillStored == len(h.seen) {
		return // no deletion is on its way, which spares a large store the search below
	}
	deleted := maps.Clone(h.seen)
	for _, object := range objects {
		name, _ := cache.ObjectToName(object) // what has no name was never seen
		delete(deleted, name)
	}
	for name := range deleted {
		h.expected[name] = objectState{}
	}
}

func (h *trackedHandler) left() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.expected)
}

func (h *trackedHandler) remove() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.seen, h.expected = nil, nil
}
