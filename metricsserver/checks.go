package metricsserver

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
)

type check = func(*http.Request) error

// checks is a set of named health checks. It answers a probe in the same format as the
// API server and controller-runtime. Like them it keeps the reason for a failure out of
// the answer, because a probe needs no credentials and an error can hold a secret.
type checks struct {
	mu     sync.Mutex
	byName map[string]check
	// failures has the last reason that was logged for each check that is failing.
	failures map[string]string
}

func newChecks(name string, first check) *checks {
	return &checks{byName: map[string]check{name: first}, failures: map[string]string{}}
}

// passes runs a check, and logs why it fails whenever that changes.
func (c *checks) passes(name string, run check, r *http.Request) bool {
	err := run(r)
	c.mu.Lock()
	last := c.failures[name]
	if delete(c.failures, name); err != nil {
		c.failures[name] = err.Error()
	}
	c.mu.Unlock()
	if err != nil && err.Error() != last {
		klog.FromContext(r.Context()).Info("A probe's check fails", "check", name, "reason", reason(err))
	}
	return err == nil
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
	name := r.PathValue("name")
	if run := c.snapshot()[name]; run == nil {
		http.NotFound(w, r)
	} else if !c.passes(name, run, r) {
		writeText(w, http.StatusInternalServerError, "failed: reason withheld\n")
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
		switch {
		case excluded.Has(name):
			fmt.Fprintf(&page, "[+]%s excluded: ok\n", name)
		case c.passes(name, byName[name], r):
			fmt.Fprintf(&page, "[+]%s ok\n", name)
		default:
			fmt.Fprintf(&page, "[-]%s failed: reason withheld\n", name)
			failed = true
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
