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

// A Note is what a Lease says about its holder beyond the claim. Electors that know
// nothing of notes leave one in place when they take the Lease, so a note counts only
// for the holder that it names.
type Note struct {
	Holder string
	// Container is zero unless the holder has said where it runs.
	Container Container
	// Dead is set by a restarted process that frees the holder's Lease. It never lets
	// anyone take the Lease sooner.
	Dead bool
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

// isRelease reports whether r is what a release writes. The shortened claim of a dead
// holder has the same duration, and someone may clear its holder by hand. But its two
// times always differ, whereas a release sets both to the present.
func (r Record) isRelease() bool {
	return r.Holder == "" && r.Duration == ReleasedDuration && (!r.Note.Dead || r.Acquired == r.Renewed)
}

// Key identifies the state that a compare-and-swap on r expects. It includes the
// UID, because a lock can be deleted and created again.
func (r Record) Key() string {
	if !r.Exists {
		return ""
	}
	return string(r.UID) + "/" + r.Version
}
