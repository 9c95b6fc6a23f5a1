package catchup

import (
	"context"
	"fmt"
	"maps"
	"path"
	"runtime"
	"slices"
	"sync"
	"time"
	"weak"

	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/retry"
)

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
	return t.add(handler, cache.HandlerOptions{})
}

func (t tracking) AddEventHandlerWithResyncPeriod(handler cache.ResourceEventHandler, period time.Duration) (cache.ResourceEventHandlerRegistration, error) {
	return t.add(handler, cache.HandlerOptions{ResyncPeriod: &period})
}

func (t tracking) AddEventHandlerWithOptions(handler cache.ResourceEventHandler, options cache.HandlerOptions) (cache.ResourceEventHandlerRegistration, error) {
	return t.add(handler, options)
}

func (t tracking) add(handler cache.ResourceEventHandler, options cache.HandlerOptions) (cache.ResourceEventHandlerRegistration, error) {
	// Nearly all handlers have the same type, so only the place tells a reader which one is meant.
	_, file, line, _ := runtime.Caller(2)
	h, store := &trackedHandler{handler: handler, addedAt: fmt.Sprint(path.Base(file), ":", line), seen: map[cache.ObjectName]string{}}, t.GetStore()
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
func (i *Informer) awaitHandlers(ctx context.Context, remind func(*Informer, error)) error {
	handlers := handlersOf(i.GetStore())
	for _, h := range handlers {
		h.expect(i.GetStore())
	}
	for _, h := range handlers {
		var reason error
		done := poll(ctx, func() bool {
			left := h.left()
			if left == 0 || i.IsStopped() {
				return true
			}
			reason = fmt.Errorf("the event handler that was added at %s has yet to handle %d objects: "+
				"a tracked handler must not wait for a write loop", h.addedAt, left)
			remind(i, reason)
			return false
		})
		if !done {
			return retry.Interrupted(ctx, reason)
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
	addedAt      string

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
	deleted := maps.Clone(h.seen)
	for _, object := range store.List() {
		name, _ := cache.ObjectToName(object) // an informer stores nothing that has no name
		if seen, ok := h.seen[name]; !ok || seen != versionOf(object) {
			h.expected[name] = objectState{true, versionOf(object)}
		}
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
