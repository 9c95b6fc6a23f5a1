package lease

import (
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// releasedDuration is what client-go writes beside the empty holder on release.
const releasedDuration = time.Second

// A claim is the part of a lock that candidates write. Its timestamps, in
// microseconds, make each renewal differ from the last and decide nothing.
type claim struct {
	holder            string
	duration          time.Duration
	acquired, renewed int64
	transitions       int32
}

// A record is one state of a lock, be it a Lease or a legacy ConfigMap.
type record struct {
	claim
	exists  bool
	uid     types.UID
	version string

	// pin says who owns the lock regardless of its claim and of time.
	pin string

	// unusable says why the object must never be taken for a lock.
	unusable error

	// object is what a write starts from, so that what others set survives.
	object runtime.Object
}

// key is what a compare-and-swap on r compares.
func (r record) key() string {
	if !r.exists {
		return ""
	}
	return string(r.uid) + "/" + r.version
}

// clip bounds text from the cluster for a log line or an error.
func clip(text string) string { return clipTo(text, 128) }

// A clippedError is an error from the cluster, with its text bounded.
type clippedError struct{ error }

func (e clippedError) Error() string { return clipTo(e.error.Error(), 1024) }
func (e clippedError) Unwrap() error { return e.error }

func clipError(err error) error { return clippedError{err} }

func clipTo(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return fmt.Sprintf("%s... (%d bytes)", strings.ToValidUTF8(text[:limit], ""), len(text))
}
