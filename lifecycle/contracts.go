package lifecycle

import (
	"context"
	"time"
)

// An Elector runs the leader election, which decides which replica may write.
type Elector interface {
	// Campaign blocks until this process is the leader, or until ctx ends. The Term
	// outlives ctx: the Elector keeps renewing it until it is released or
	// abandoned.
	Campaign(ctx context.Context) (Term, error)

	// Close is called after the last Campaign has returned. It releases any lock
	// that an interrupted campaign may have acquired, and stops the Elector's
	// goroutines.
	Close(ctx context.Context) error
}

// A Term is one uninterrupted period of leadership. A Term that has ended never
// resumes.
type Term interface {
	// Identity returns the holder's name as the other replicas see it.
	Identity() string

	// Open opens the guard. Writes are refused until it is called.
	Open()

	// Err returns nil while the term lasts, and afterwards the reason why it ended.
	// It checks the clock on every call, so it is correct even if the process has
	// just resumed from a long pause.
	Err() error

	// Lost returns a channel that is closed if the term ends for any reason other
	// than Release or Abandon.
	Lost() <-chan struct{}

	// Grace returns how long the process has to shut down after the term is lost.
	Grace() time.Duration

	// Release refuses new writes, waits for the responses to the writes already
	// sent, and then frees the lease for a successor. If ctx ends while a write is
	// still in flight, Release abandons the term instead and returns an error.
	Release(ctx context.Context) error

	// Abandon refuses new writes, cancels the writes in flight, and stops renewing
	// the lease, which is left to expire. It does nothing if the term has already
	// ended.
	Abandon()
}

// A Cache is a local copy of cluster state that write loops read.
type Cache interface {
	// Run fills the cache and keeps it up to date until ctx ends. It calls report
	// with nil when the cache has synced. Until then, it calls report with each
	// error that keeps the cache from syncing.
	Run(ctx context.Context, report func(error)) error

	// CatchUp is called each time this process becomes the leader. It returns when
	// the cache reflects every write that had completed before the call.
	CatchUp(ctx context.Context) error
}
