package lease

import (
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/util/resourceversion"
)

// A view is what one candidate knows about a lock, and since when on its own
// clock.
type view struct {
	// fallback stands in for a duration that the record does not give.
	fallback time.Duration
	// deletionReleases is true of a leader-for-life lock.
	deletionReleases bool

	record
	known    bool
	everSeen bool
	// epoch counts the states that the view has been in.
	epoch int

	changedAt time.Time
	// The lock is free at freeAt, or as soon as heldBy is known to have ended.
	freeAt time.Time
	heldBy string
}

// newer orders r after the view by resourceVersion, if that can be done. A 404
// has none, so a lagging watch cannot be told from a current one after it.
func (v *view) newer(r record) (newer, comparable bool) {
	if !v.known {
		return true, true
	}
	order, err := resourceversion.CompareResourceVersion(r.version, v.version)
	return order > 0, err == nil
}

// adopt makes r the view, and reports whether it is another state of the lock.
func (v *view) adopt(now time.Time, r record) bool {
	moved := !v.known || r.key() != v.key()
	if moved {
		v.epoch++
	}
	// A change of labels is no sign of life, and must not put off a takeover.
	if !v.known || r.exists != v.exists || r.uid != v.uid || r.claim != v.claim {
		v.changedAt = now
		wait, heldBy := v.waitFor(now, r)
		v.freeAt, v.heldBy = now.Add(wait), heldBy
	}
	v.record, v.known, v.everSeen = r, true, v.everSeen || r.exists
	return moved
}

// waitFor is how long a term may still be alive, and whose, on going from the
// view to r.
func (v *view) waitFor(now time.Time, r record) (wait time.Duration, heldBy string) {
	switch {
	case r.holder != "" && r.duration > 0:
		return r.duration, r.holder
	case r.holder != "":
		return v.fallback, r.holder
	case !v.everSeen, r.duration == releasedDuration, r.duration <= 0 && v.deletionReleases:
		return 0, ""
	case r.duration <= 0:
		// It was deleted or emptied. Its holder may not know yet, and may be
		// anyone by now.
		return max(v.duration, v.fallback, v.freeAt.Sub(now)), ""
	case r.uid == v.uid && r.transitions == v.transitions:
		// A release would have shortened the duration. This holder was blanked
		// by someone else, and may not know yet.
		return r.duration, v.heldBy
	}
	return r.duration, ""
}

// obstacle says why the lock cannot be taken yet. It does not change from one
// renewal to the next.
func (v *view) obstacle() string {
	switch {
	case !v.known:
		return "it has not been read yet"
	case v.pin != "":
		return v.pin
	case !v.exists:
		return fmt.Sprint("it was deleted, and its holder may not know for ", v.freeAt.Sub(v.changedAt))
	case v.holder == "":
		return fmt.Sprint("its holder was blanked, and may not know for ", v.freeAt.Sub(v.changedAt))
	case v.duration <= 0:
		return fmt.Sprintf("held by %q, with no lease duration: assuming %v", clip(v.holder), v.fallback)
	}
	return fmt.Sprintf("held by %q, with a lease duration of %v", clip(v.holder), v.duration)
}
