package ctrlruntime

import (
	"net/http"
	"sync"

	"sigs.k8s.io/controller-runtime/pkg/healthz"
)

// checks adds health checks to one probe under the stock manager's rules: any name
// will do, and a second check of the same name replaces the first.
type checks struct {
	add func(name string, check func(*http.Request) error) error

	mu     sync.Mutex
	byName map[string]healthz.Checker
}

func newChecks(add func(string, func(*http.Request) error) error) *checks {
	return &checks{add: add, byName: map[string]healthz.Checker{}}
}

func (c *checks) set(name string, check healthz.Checker) error {
	if check == nil {
		return c.add(name, nil) // which explains the mistake
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byName[name] == nil {
		current := func(req *http.Request) error { return c.get(name)(req) }
		// If stepdown has a check of this name, the program's gets a longer one.
		if err := c.add(name, current); err != nil && c.add(name+"-manager", current) != nil {
			return err
		}
	}
	c.byName[name] = check
	return nil
}

func (c *checks) get(name string) healthz.Checker {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byName[name]
}
