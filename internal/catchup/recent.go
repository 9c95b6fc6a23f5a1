package catchup

import "time"

// recentFor is how long after the start of a catch-up the changes since then count as recent.
const recentFor = time.Minute

// A catchUpStart is the time at which a catch-up began, and the version that the store had.
type catchUpStart struct {
	time    time.Time
	version string
}

// IsRecent reports whether a catch-up began within the last minute, and the store
// received the given version of an object after that. It is for ordering work, and
// is false for versions that cannot be compared.
func (i *Informer) IsRecent(resourceVersion string) bool {
	start := i.lastCatchUp.Load()
	return start != nil && time.Since(start.time) < recentFor && isBefore(start.version, resourceVersion)
}
