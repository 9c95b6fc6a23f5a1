package scope

import "time"

// Problems is the part of a lifecycle.Status that only the metrics server reads. Package
// hidden gives access to it.
type Problems struct {
	// StuckWork is sorted by age, oldest first.
	StuckWork []StuckWork

	// Caches is sorted by resource. A resource appears once for each informer that has
	// the problem.
	Caches []CacheProblem

	// LogBlocked is true while one of the Runner's own log lines is overdue.
	LogBlocked bool
}

// StuckWork describes a call of lifecycle.Track that has lasted for too long.
type StuckWork struct {
	Goroutine, Item string
	Started         time.Time
}
