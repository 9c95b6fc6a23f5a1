package ctrlruntime

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"sync"

	"sigs.k8s.io/controller-runtime/pkg/healthz"

	"github.com/stepdown/stepdown/internal/scope"
)

// A server can neither replace nor remove a handler or a check, and a group needs both. So
// the server gets one entry that never changes, and that looks the group's up in a table.

// routes has the groups' handlers on one server.
type routes struct {
	register func(path string, handler http.Handler) error

	mu sync.RWMutex
	// byPath has each path that is registered. The route is zero while no group serves it.
	byPath map[string]route
}

type route struct {
	group   scope.Group
	handler http.Handler
}

func newRoutes(register func(string, http.Handler) error) *routes {
	return &routes{register: register, byPath: map[string]route{}}
}

// set makes path lead to a group's handler. It may replace one of the same group.
func (r *routes) set(group scope.Group, path string, handler http.Handler) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch current, registered := r.byPath[path]; {
	case handler == nil:
		return fmt.Errorf("cannot serve %s: pass a handler that is not nil", path)
	case current.group != nil && current.group.Name() != group.Name():
		return fmt.Errorf("cannot serve %s, because group %q does: choose another path", path, current.group.Name())
	case !registered:
		if err := r.register(path, r.dispatch(path)); err != nil {
			return err
		}
	}
	r.byPath[path] = route{group, handler}
	return nil
}

func (r *routes) dispatch(path string) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		r.mu.RLock()
		current := r.byPath[path]
		r.mu.RUnlock()
		if current.group == nil {
			http.Error(w, "the group that serves this path is not running", http.StatusServiceUnavailable)
			return
		}
		// The group in the context makes the handler's reads count as the group's.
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

// checks has the program's checks on one probe, under the stock manager's rules: any
// name will do, and a second check of the same name replaces the first.
type checks struct {
	register func(name string, check func(*http.Request) error) error

	mu sync.Mutex
	// byName has each name that is registered with the probe, and the checks behind it.
	// A check of the manager is alone there. Those of all groups share nameGroupChecks.
	byName map[string]map[checkKey]healthz.Checker
}

type checkKey struct{ user, name string }

func newChecks(register func(string, func(*http.Request) error) error) *checks {
	return &checks{register: register, byName: map[string]map[checkKey]healthz.Checker{}}
}

// set adds a check of a group, or of theManager.
func (c *checks) set(user, name string, check healthz.Checker) error {
	if check == nil {
		return c.register(name, nil) // which explains the mistake
	}
	key := checkKey{user, name}
	if user != theManager {
		name = nameGroupChecks
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byName[name] == nil {
		run := func(req *http.Request) error { return c.run(name, req) }
		// If stepdown has a check of this name, the program's gets a longer one.
		if err := c.register(name, run); err != nil && c.register(name+"-manager", run) != nil {
			return err
		}
		c.byName[name] = map[checkKey]healthz.Checker{}
	}
	c.byName[name][key] = check
	return nil
}

func (c *checks) run(name string, req *http.Request) (all error) {
	c.mu.Lock()
	current := maps.Clone(c.byName[name]) // a check may be slow, so it runs without the lock
	c.mu.Unlock()
	for key, check := range current {
		err := check(req)
		if err != nil && key.user != theManager {
			err = fmt.Errorf("%s/%s: %w", key.user, key.name, err)
		}
		all = errors.Join(all, err)
	}
	return all
}

func (c *checks) withdraw(group string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.byName[nameGroupChecks], func(key checkKey, _ healthz.Checker) bool { return key.user == group })
}
