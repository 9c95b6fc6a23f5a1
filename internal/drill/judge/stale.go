package judge

import (
	"bytes"
	"slices"
	"strconv"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// stale reports whether a new leader based w on data that was older than what its
// predecessor had already written to the same object. The judge cannot see into a
// cache, so it accepts only three kinds of evidence, each in a function below.
func (t *trial) stale(w proxy.Request) bool {
	term, _ := t.lastHolding(w.Client, w.Arrived)
	inherited := filter(t.writes, func(old write) bool {
		return old.Client != w.Client && sameObject(old.Request, w) && proxy.Succeeded(old.Request) && old.Answered.Before(term.From)
	})
	if len(inherited) == 0 {
		return false
	}
	latest := inherited[len(inherited)-1].Request
	if w.Sent.ResourceVersion != "" {
		return olderVersion(w, latest)
	}
	lagging := t.Fault.Kind == Lag && latest.Arrived.After(t.Fault.Began) && w.Arrived.Before(t.Fault.Ended)
	return lagging && (t.uninformed(w, latest) || t.reverts(w, inherited))
}

func sameObject(a, b proxy.Request) bool {
	return a.Name != "" && a.Name == b.Name && a.Namespace == b.Namespace && a.Resource == b.Resource && a.Group == b.Group
}

// olderVersion reports whether w names a version from before the predecessor's write.
func olderVersion(w, latest proxy.Request) bool {
	sent, sentErr := strconv.ParseUint(w.Sent.ResourceVersion, 10, 64)
	stored, storedErr := strconv.ParseUint(latest.Stored.ResourceVersion, 10, 64)
	return sentErr == nil && storedErr == nil && sent < stored
}

// uninformed reports whether the sender of w works from watches that had not yet come
// to the predecessor's write, and has read nothing by other means since the lag began.
func (t *trial) uninformed(w, latest proxy.Request) bool {
	if w.Arrived.Sub(latest.Arrived) > t.Fault.Behind {
		return false
	}
	reads := filter(t.Requests, func(r proxy.Request) bool {
		return r.Client == w.Client && !proxy.Write(r) && r.Resource != "" && !OnLease(r) && r.Arrived.Before(w.Arrived)
	})
	return slices.ContainsFunc(reads, proxy.Verb("watch")) && !slices.ContainsFunc(reads, proxy.After(t.Fault.Began))
}

// reverts reports whether w repeats, byte for byte, a passing state that the predecessor
// wrote and then replaced. A body that it kept coming back to, such as a status that
// says "Progressing", proves nothing, and neither does one that it wrote at its start.
func (t *trial) reverts(w proxy.Request, inherited []write) bool {
	same := func(a, b write) bool { return bytes.Equal(a.Sent.Raw, b.Sent.Raw) }
	states := slices.CompactFunc(filter(inherited, func(old write) bool { return old.Subresource == w.Subresource }), same)
	repeated := filter(states, func(old write) bool { return bytes.Equal(old.Sent.Raw, w.Sent.Raw) })
	return len(repeated) == 1 && repeated[0].Arrived.After(t.Ready) && !same(repeated[0], states[len(states)-1])
}
