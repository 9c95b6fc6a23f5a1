package history

import (
	"errors"
	"fmt"
	"strconv"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/test/proxy"
)

// VersionKey is the key of a source's data that lets the checker tell old from
// new. Its value is a positive number that grows with each change to the
// source. ConfigMaps without it are not judged for their content.
const VersionKey = "version"

// Version returns the number under VersionKey in the body's ConfigMap, or zero.
func Version(b proxy.Body) int {
	if b.ConfigMap == nil {
		return 0
	}
	v, _ := strconv.Atoi(b.ConfigMap.Data[VersionKey])
	return v
}

func (h History) isSource(r proxy.Request) bool {
	return r.Client == Outsider && r.Resource == "configmaps" && r.Namespace == h.Namespace && proxy.Succeeded(r)
}

// checkFreshness counts a stale write even if the server refused it, because
// the operator acted on old data and was saved only by luck.
func (h History) checkFreshness(terms []Term) error {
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
	var found violations
	copies := map[types.NamespacedName]mirrored{}
	edits := h.reached(h.isSource)
	sources := map[string]int{}

	for _, w := range h.work() {
		for ; len(edits) > 0 && edits[0].Reached.Before(w.Reached); edits = edits[1:] {
			sources[edits[0].Name] = Version(edits[0].Stored)
		}
		key := types.NamespacedName{Namespace: w.Namespace, Name: w.Name}
		c := copies[key]
		if term := termAt(terms, w.Reached); term != c.term {
			c.inherited, c.term = c.latest, term
		}

		var stale bool
		switch version := Version(w.Sent); {
		case w.Resource != "configmaps":
			continue
		case w.Verb == "delete":
			// The source has not changed since a predecessor saw fit to copy it.
			stale = c.inherited.version > 0 && !c.inherited.deleted && sources[w.Name] == c.inherited.version
			c.latest.deleted = c.latest.deleted || proxy.Succeeded(w)
		case version > 0:
			stale = version < c.inherited.version || version == c.inherited.version && c.inherited.deleted
			if proxy.Succeeded(w) && version >= c.latest.version {
				c.latest = state{version: version}
			}
		}
		if stale {
			found.add(fmt.Errorf("%w: at %s, after %+v: %s", ErrStale, clock(w.Reached), c.inherited, w))
		}
		copies[key] = c
	}
	return errors.Join(found...)
}
