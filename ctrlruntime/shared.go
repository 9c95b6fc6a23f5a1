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

	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/healthz"

	"github.com/stepdown/stepdown/internal/scope"
)

// conversionPath is where controller-runtime's builder serves the conversions of all kinds.
const conversionPath = "/convert"

// sharedByGroups holds what groups add to the parts of the manager that outlive them.
type sharedByGroups struct {
	manager         *adapter
	users           *informerUsers
	webhooks, pages *routes
	ready, live     *groupChecks

	// registering is held while a webhook is added.
	registering sync.Mutex
}

func newSharedByGroups(m *adapter) *sharedByGroups {
	return &sharedByGroups{
		manager: m, users: m.runnables.caches.users,
		webhooks: newRoutes(func(path string, hook http.Handler) error { m.webhooks.Register(path, hook); return nil }),
		pages:    newRoutes(m.op.Metrics.Handle),
		ready:    &groupChecks{probe: m.ready, byGroup: map[string]map[string]healthz.Checker{}},
		live:     &groupChecks{probe: m.live, byGroup: map[string]map[string]healthz.Checker{}},
	}
}

// release withdraws everything that a group has added. ctx supplies only the logger.
func (s *sharedByGroups) release(ctx context.Context, group string) {
	s.webhooks.withdraw(group)
	s.pages.withdraw(group)
	s.ready.withdraw(group)
	s.live.withdraw(group)
	if err := s.users.removeGroup(context.WithoutCancel(ctx), group); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot stop the informers of a group", "group", group)
	}
}

// addWebhook also starts the webhook server, if this is its first use.
func (s *sharedByGroups) addWebhook(group scope.Group, path string, hook http.Handler) error {
	s.registering.Lock()
	defer s.registering.Unlock()
	defer s.manager.serveWebhooks()
	if path != conversionPath {
		return s.webhooks.set(group, path, hook)
	}
	// This handler belongs to no one group, so it is added once and stays.
	server := s.manager.webhooks
	if mux := server.WebhookMux(); mux != nil {
		if _, pattern := mux.Handler(&http.Request{URL: &url.URL{Path: path}}); pattern == path {
			return nil
		}
	}
	server.Register(path, hook)
	return nil
}

// routes lets groups add handlers to a server that can neither remove nor replace one.
// Each path is registered once, and leads to the handler that a group has set last.
type routes struct {
	register func(path string, handler http.Handler) error

	mu     sync.RWMutex
	byPath map[string]route
}

// A route is the zero value while no group serves its path.
type route struct {
	group   scope.Group
	handler http.Handler
}

func newRoutes(register func(string, http.Handler) error) *routes {
	return &routes{register: register, byPath: map[string]route{}}
}

func (r *routes) set(group scope.Group, path string, handler http.Handler) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch current, registered := r.byPath[path]; {
	case handler == nil:
		return fmt.Errorf("cannot serve %s: pass a handler that is not nil", path)
	case current.group != nil && current.group.Name() != group.Name():
		return fmt.Errorf("cannot serve %s, because group %q does: choose another path", path, current.group.Name())
	case !registered:
		if err := r.register(path, r.dispatcher(path)); err != nil {
			return err
		}
	}
	r.byPath[path] = route{group, handler}
	return nil
}

func (r *routes) dispatcher(path string) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		r.mu.RLock()
		current := r.byPath[path]
		r.mu.RUnlock()
		if current.handler == nil {
			http.Error(w, "the group that serves this path is not running", http.StatusServiceUnavailable)
			return
		}
		current.handler.ServeHTTP(w, req.WithContext(scope.WithGroup(req.Context(), current.group)))
	}
}

func (r *routes) withdraw(group string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for path, current := range r.byPath {
		if current.group != nil && current.group.Name() == group {
			r.byPath[path] = route{}
		}
	}
}

// groupChecks presents the checks of all groups to one probe as a single check.
type groupChecks struct {
	probe *checks

	mu      sync.Mutex
	byGroup map[string]map[string]healthz.Checker
}

func (c *groupChecks) set(group, name string, check healthz.Checker) error {
	if check == nil {
		return c.probe.set(name, nil) // which explains the mistake
	}
	c.mu.Lock()
	if c.byGroup[group] == nil {
		c.byGroup[group] = map[string]healthz.Checker{}
	}
	c.byGroup[group][group+"/"+name] = check
	c.mu.Unlock()
	return c.probe.set("stepdown-groups", c.check)
}

func (c *groupChecks) withdraw(group string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byGroup, group)
}

func (c *groupChecks) check(req *http.Request) error {
	all := map[string]healthz.Checker{}
	c.mu.Lock()
	for _, checks := range c.byGroup {
		maps.Copy(all, checks)
	}
	c.mu.Unlock()

	var errs []error
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if err := all[name](req); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", name, err))
		}
	}
	return errors.Join(errs...)
}
