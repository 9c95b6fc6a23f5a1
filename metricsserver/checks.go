package metricsserver

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"
)

type check = func(*http.Request) error

// checks is a set of named health checks. It answers a probe in the same format
// as the API server and controller-runtime, except that it also shows why a check
// failed.
type checks struct {
	mu     sync.Mutex
	byName map[string]check
}

func newChecks(name string, first check) *checks {
	return &checks{byName: map[string]check{name: first}}
}

func (c *checks) add(name string, run check) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case name == "" || name != oneLine(name):
		return fmt.Errorf("cannot add the check %q: give it a name in printable characters", name)
	case run == nil:
		return fmt.Errorf("cannot add the check %q: pass a function that is not nil", name)
	case c.byName[name] != nil:
		return fmt.Errorf("cannot add the check %q: the name is taken, so choose another", name)
	}
	c.byName[name] = run
	return nil
}

// snapshot copies the checks, so that a slow check does not run with the lock
// held.
func (c *checks) snapshot() map[string]check {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.byName)
}

func (c *checks) route(mux *http.ServeMux, probe string) {
	all := func(w http.ResponseWriter, r *http.Request) { c.serveAll(w, r, probe) }
	mux.HandleFunc("/"+probe, all)
	mux.HandleFunc("/"+probe+"/{$}", all)
	mux.HandleFunc("/"+probe+"/{name...}", c.serveOne)
}

func (c *checks) serveOne(w http.ResponseWriter, r *http.Request) {
	run := c.snapshot()[r.PathValue("name")]
	if run == nil {
		http.NotFound(w, r)
	} else if err := run(r); err != nil {
		writeText(w, http.StatusInternalServerError, "failed: "+reason(err)+"\n")
	} else {
		writeText(w, http.StatusOK, "ok")
	}
}

func (c *checks) serveAll(w http.ResponseWriter, r *http.Request, probe string) {
	query, excluded := r.URL.Query(), sets.New[string]()
	for _, names := range query["exclude"] {
		for name := range strings.SplitSeq(names, ",") {
			excluded.Insert(strings.TrimSpace(name))
		}
	}

	var page strings.Builder
	byName, failed := c.snapshot(), false
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		if excluded.Has(name) {
			fmt.Fprintf(&page, "[+]%s excluded: ok\n", name)
		} else if err := byName[name](r); err != nil {
			fmt.Fprintf(&page, "[-]%s failed: %s\n", name, reason(err))
			failed = true
		} else {
			fmt.Fprintf(&page, "[+]%s ok\n", name)
		}
	}
	if unknown := excluded.Difference(sets.KeySet(byName)); len(unknown) > 0 {
		fmt.Fprintf(&page, "warn: some health checks cannot be excluded: no matches for %q\n", sets.List(unknown))
	}

	switch {
	case failed:
		writeText(w, http.StatusInternalServerError, page.String()+probe+" check failed\n")
	case query.Has("verbose"):
		writeText(w, http.StatusOK, page.String()+probe+" check passed\n")
	default:
		writeText(w, http.StatusOK, "ok")
	}
}
