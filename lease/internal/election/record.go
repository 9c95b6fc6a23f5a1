package election

import (
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// ReleasedDuration is the duration, beside an empty holder, in a lock that was
// released. client-go writes the same.
const ReleasedDuration = time.Second

// A Claim is the part of a lock that candidates write.
type Claim struct {
	Holder   string
	Duration time.Duration
	// Acquired and Renewed are Unix times in microseconds, from the holder's
	// clock. They make each renewal differ from the last, and play no part in expiry.
	Acquired, Renewed int64
	// Transitions counts the changes of holder.
	Transitions int32
}

// A Note is what a lock says about its holder beyond the claim. Electors that know
// nothing of notes leave one in place when they take the lock, so a note counts only
// for the holder that it names.
type Note struct {
	Holder string
	// Container is zero unless the holder has said where it runs.
	Container Container
	// Dead is set by a restarted process that frees the holder's Lease. It never lets
	// anyone take the Lease sooner.
	Dead bool
	// Farewell is zero except in a release.
	Farewell Farewell
}

// A Record is one state of a lock, which is a Lease or a legacy ConfigMap.
type Record struct {
	Claim
	Exists bool
	UID    types.UID
	// Version is the resourceVersion. It is empty if a read found no object.
	Version string

	// Note is zero if there is none, or if BadNote says why it cannot be read.
	Note    Note
	BadNote error

	// Pinned, if set, says why the lock is held whatever its claim says and however
	// much time passes. A leader-for-life lock is pinned while its owner Pod runs.
	Pinned string

	// Unusable, if set, says why the object must never be used as a lock.
	Unusable error

	// Object is the API object. A write starts from a copy of it, so that the
	// labels and annotations of others survive.
	Object runtime.Object
}

// isRelease reports whether r is what a release writes: no holder, and ReleasedDuration.
//
// A dead holder's claim is shortened to that same duration (see restart.go), so it would
// look like a release if someone cleared its holder by hand. The times tell them apart:
// Acquired and Renewed are equal in a release, and never equal in a shortened claim.
func (r Record) isRelease() bool {
	return r.Holder == "" && r.Duration == ReleasedDuration && (!r.Note.Dead || r.Acquired == r.Renewed)
}

// isEmpty reports whether r has no claim at all, as when the lock has been deleted, or
// replaced by the empty one from a chart.
func (r Record) isEmpty() bool { return r.Holder == "" && r.Duration <= 0 }

// Key identifies the state that a compare-and-swap on r expects. It includes the
// UID, because a lock can be deleted and created again.
func (r Record) Key() string {
	if !r.Exists {
		return ""
	}
	return string(r.UID) + "/" + r.Version
}
