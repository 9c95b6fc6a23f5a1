package election

import (
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/util/resourceversion"

	"github.com/stepdown/stepdown/lease/internal/clip"
)

// A View is what one candidate knows about a lock: the latest record that it has
// seen, and when, on its own clock, that record stops protecting its holder.
type View struct {
	// DefaultDuration is assumed for a record that has no lease duration.
	DefaultDuration time.Duration
	// ForLife is set for a leader-for-life lock, which is released by deleting it.
	ForLife bool

	Record
	// Known is false until the first record arrives.
	Known bool
	// EverExisted is set once the lock has been seen to exist.
	EverExisted bool
	// Generation grows by one for each new state of the lock.
	Generation int

	// ChangedAt is when the claim was last seen to change.
	ChangedAt time.Time
	// ExpiresAt is when the lock may be taken, if the claim does not change again.
	ExpiresAt time.Time
	// PossibleLeader is the only identity that may be leading until ExpiresAt. It is empty if
	// there is none, or if it could be anyone.
	PossibleLeader string
}

// Observe makes r the current record, and reports whether r is a new state of the
// lock. If the claim has changed, the wait for its expiry starts again from now.
func (v *View) Observe(now time.Time, r Record) (changed bool) {
	if changed = !v.Known || r.Key() != v.Key(); changed {
		v.Generation++
	}
	// A new label does not show that the holder is alive, so it must not delay a
	// takeover.
	if !v.Known || r.Exists != v.Exists || r.UID != v.UID || r.Claim != v.Claim {
		wait, possibleLeader := v.waitAfter(now, r)
		if v.mayBeOldCopy(now, r) {
			// Whatever r says, the leader that we knew may still be working.
			wait, possibleLeader = max(wait, v.Duration, v.ExpiresAt.Sub(now)), ""
			if r.Holder == "" {
				wait = max(wait, v.DefaultDuration) // so may one whose claim we have missed
			}
		}
		v.ChangedAt, v.ExpiresAt, v.PossibleLeader = now, now.Add(wait), possibleLeader
	}
	v.Record, v.Known, v.EverExisted = r, true, v.EverExisted || r.Exists
	return changed
}

// waitAfter returns how long a term may still last, and whose term that is, given
// that the lock has just changed from the current record to r.
func (v *View) waitAfter(now time.Time, r Record) (wait time.Duration, possibleLeader string) {
	switch {
	case r.Holder != "" && r.Duration > 0:
		return r.Duration, r.Holder
	case r.Holder != "":
		return v.DefaultDuration, r.Holder

	// From here on the record names no holder.
	case r.isRelease():
		return r.waitAfterRelease(), ""
	case !v.EverExisted && (r.Renewed <= 0 || r.Duration <= 0):
		// There is no sign of a holder to wait for, as on the first start in a cluster.
		return 0, ""
	case r.Duration <= 0 && v.ForLife:
		// The holder released the lock, or its Pod is gone.
		return 0, ""
	case r.Duration <= 0:
		// Someone deleted or emptied the lock. The leader may not have noticed, and
		// we may have missed a change of leader, so wait for the longest term that
		// we know of.
		return max(v.Duration, v.DefaultDuration, v.ExpiresAt.Sub(now)), ""
	case r.UID == v.UID && r.Transitions == v.Transitions:
		// This is not a release, so someone cleared the holder by hand. The holder that
		// we knew may not have noticed.
		return r.Duration, v.PossibleLeader
	default:
		// The same, but we missed a change of leader.
		return r.Duration, ""
	}
}

// mayBeOldCopy reports whether someone may have restored r over a later state. In an
// election the count of transitions only grows, and no standby creates a new object
// before the old one has expired. A false alarm lasts only until the next renewal.
func (v *View) mayBeOldCopy(now time.Time, r Record) bool {
	if !v.EverExisted || !r.Exists || v.ForLife {
		return false
	}
	return r.Transitions < v.Transitions || r.UID != v.UID && now.Before(v.ExpiresAt)
}

// compare reports whether r is newer than the current record. ok is false if the
// versions cannot be ordered, as after a read that found no object.
func (v *View) compare(r Record) (newer, ok bool) {
	if !v.Known {
		return true, true
	}
	order, err := resourceversion.CompareResourceVersion(r.Version, v.Version)
	return order > 0, err == nil
}

// WhyNotFree says why the lock cannot be taken yet. The text stays the same from
// one renewal to the next, so that a caller can log it only when it changes.
func (v View) WhyNotFree() string {
	switch wait := v.ExpiresAt.Sub(v.ChangedAt); {
	case !v.Known:
		return "it has not been read yet"
	case v.Pinned != "":
		return v.Pinned
	case !v.Exists:
		return fmt.Sprint("it was deleted, and its holder may not know for ", wait)
	case v.isRelease() && wait == UncertainWriteWait:
		return "it was released, but its holder's last writes may still land"
	case v.isRelease(), v.Holder != v.PossibleLeader && v.Holder != "":
		return fmt.Sprint("it may be an old copy, and a later holder may not know for ", wait)
	case v.Holder == "":
		return fmt.Sprint("its holder was blanked, and may not know for ", wait)
	case v.Duration <= 0:
		return fmt.Sprintf("held by %q, with no lease duration: assuming %v", clip.Name(v.Holder), v.DefaultDuration)
	default:
		return fmt.Sprintf("held by %q, with a lease duration of %v", clip.Name(v.Holder), v.Duration)
	}
}
