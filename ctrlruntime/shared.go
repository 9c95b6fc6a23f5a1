package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/healthz"

	"github.com/stepdown/stepdown/internal/scope"
)

// conversionPath is where controller-runtime's builder serves the conversions of all kinds.
const conversionPath = "/convert"

// sharedByGroups holds what groups add to the parts of the manager that outlive them.
// None of those parts can remove anything, so each gets one entry that leads here.
type sharedByGroups struct {
	manager         *adapter
	users           *informerUsers
	webhooks, pages routes
	ready, live     slots[healthz.Checker]

	// registering is held while a path is added to a server.
	registering sync.Mutex
}

// routes are the groups' handlers on one server.
type routes struct {
	slots[http.Handler]
	registered sets.Set[string] // guarded by registering
}

func newSharedByGroups(m *adapter) *sharedByGroups {
	s := &sharedByGroups{manager: m, users: m.runnables.caches.users}
	s.webhooks.registered, s.pages.registered = sets.New[string](), sets.New[string]()
	return s
}

// withdraw takes back a group's handlers and checks.
func (s *sharedByGroups) withdraw(group string) {
	s.webhooks.withdraw(group)
	s.pages.withdraw(group)
	s.ready.withdraw(group)
	s.live.withdraw(group)
}

// release takes back everything of a group that has become idle. ctx supplies only values.
func (s *sharedByGroups) release(ctx context.Context, group string) {
	s.withdraw(group)
	if err := s.users.removeGroup(context.WithoutCancel(ctx), group); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot stop the informers of a group", "group", group)
	}
}

// addWebhook also starts the webhook server, if this is its first use.
func (s *sharedByGroups) addWebhook(group scope.Group, path string, hook http.Handler) error {
	defer s.manager.serveWebhooks()
	server := s.manager.webhooks
	if path != conversionPath {
		return s.addRoute(&s.webhooks, group, path, hook, func(path string, hook http.Handler) error { server.Register(path, hook); return nil })
	}

	// This handler belongs to no one group, so it is added once and stays.
	s.registering.Lock()
	defer s.registering.Unlock()
	if mux := server.WebhookMux(); mux != nil {
		if _, pattern := mux.Handler(&http.Request{URL: &url.URL{Path: path}}); pattern == path {
			return nil
		}
	}
	server.Register(path, hook)
	return nil
}

// addRoute makes path lead to a group's handler. It calls register the first time only.
func (s *sharedByGroups) addRoute(routes *routes, group scope.Group, path string, handler http.Handler, register func(string, http.Handler) error) error {
	s.registering.Lock()
	defer s.registering.Unlock()
	dispatch := func(w http.ResponseWriter, req *http.Request) {
		current := routes.get(path)
		if current.group == nil {
			http.Error(w, "the group that serves this path is not running", http.StatusServiceUnavailable)
			return
		}
		// The group in the context makes the handler's reads count as the group's.
		current.value.ServeHTTP(w, req.WithContext(scope.WithGroup(req.Context(), current.group)))
	}

	switch current := routes.get(path); {
	case handler == nil:
		return fmt.Errorf("cannot serve %s: pass a handler that is not nil", path)
	case current.group != nil && current.group.Name() != group.Name():
		return fmt.Errorf("cannot serve %s, because group %q does: choose another path", path, current.group.Name())
	case !routes.registered.Has(path):
		if err := register(path, http.HandlerFunc(dispatch)); err != nil {
			return err
		}
		routes.registered.Insert(path)
	}
	routes.set(path, group, handler)
	return nil
}

// addCheck adds a group's check. The probe sees the checks of all groups as a single one.
func addCheck(probe *checks, ofGroups *slots[healthz.Checker], group scope.Group, name string, check healthz.Checker) error {
	if check == nil {
		return probe.set(name, nil) // which explains the mistake
	}
	ofGroups.set(group.Name()+"/"+name, group, check)
	return probe.set("stepdown-groups", func(req *http.Request) error {
		var errs []error
		for _, name := range ofGroups.names() {
			if current := ofGroups.get(name); current.group != nil {
				if err := current.value(req); err != nil {
					errs = append(errs, fmt.Errorf("%s: %w", name, err))
				}
			}
		}
		return errors.Join(errs...)
	})
}

// slots holds values that groups have set, by name. The zero value is ready to use.
type slots[T any] struct {
	mu     sync.RWMutex
	byName map[string]slot[T]
}

type slot[T any] struct {
	group scope.Group
	value T
}

func (s *slots[T]) set(name string, group scope.Group, value T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byName == nil {
		s.byName = map[string]slot[T]{}
	}
	s.byName[name] = slot[T]{group, value}
}

// get returns a slot with no group if there is none of that name.
func (s *slots[T]) get(name string) slot[T] {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.byName[name]
}

func (s *slots[T]) names() []string {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Sorted(maps.Keys(s.byName))
}

func (s *slots[T]) withdraw(group string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.byName, func(_ string, current slot[T]) bool { return current.group.Name() == group })
}
