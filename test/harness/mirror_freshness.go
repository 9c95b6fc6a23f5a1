package harness

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// checkFreshness counts a stale write even if the server refused it, because
// the operator acted on old data and was saved only by luck.
func (h MirrorHistory) checkFreshness() error {
	// A state is the newest thing known to have been done to a copy. Deleting a
	// version is newer than writing it.
	type state struct {
		version int
		deleted bool
	}
	type mirrored struct {
		inherited, latest state
		term              int
	}
	var found history.Violations
	terms := h.Terms()
	copies := map[types.NamespacedName]mirrored{}
	edits := h.Writes(h.isSource)
	sources := map[string]int{}

	for _, w := range h.Work() {
		for ; len(edits) > 0 && edits[0].Reached.Before(w.Reached); edits = edits[1:] {
			sources[edits[0].Name] = Version(edits[0].Stored)
		}
		key := types.NamespacedName{Namespace: w.Namespace, Name: w.Name}
		c := copies[key]
		if term := history.TermAt(terms, w.Reached); term != c.term {
			c.inherited, c.term = c.latest, term
		}

		var stale bool
		switch version := Version(w.Sent); {
		case w.Resource != "configmaps":
			continue
		case w.Verb == "delete":
			// The source has not changed since a predecessor copied it.
			stale = c.inherited.version > 0 && !c.inherited.deleted && sources[w.Name] == c.inherited.version
			c.latest.deleted = c.latest.deleted || proxy.Succeeded(w)
		case version > 0:
			stale = version < c.inherited.version || version == c.inherited.version && c.inherited.deleted
			if proxy.Succeeded(w) && version >= c.latest.version {
				c.latest = state{version: version}
			}
		}
		if stale {
			found.Add(fmt.Errorf("%w: at %s, after %+v: %s", ErrStale, w.Reached.Format("15:04:05.000"), c.inherited, w))
		}
		copies[key] = c
	}
	return errors.Join(found...)
}
