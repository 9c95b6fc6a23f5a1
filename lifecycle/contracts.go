package lifecycle

import (
	"context"
	"time"
)

// An Elector decides which replica may write.
type Elector interface {
	// Campaign waits until this process leads, or ctx ends. The Term outlives
	// ctx, and the Elector keeps it alive until it is released or abandoned.
	Campaign(ctx context.Context) (Term, error)

	// Close follows the last Campaign. It gives up whatever an interrupted
	// campaign may have won, and stops the Elector's goroutines.
	Close(ctx context.Context) error
}

// A Term is one unbroken period of leadership. Once ended, it never resumes.
type Term interface {
	// Identity is the name that the other replicas know this term by.
	Identity() string

	// Open lets writes through. They are refused until then.
	Open()

	// Err is nil while the term lasts, and then says why it ended. It reads
	// the clock, so it is right even in a process that has just been thawed.
	Err() error

	// Lost is closed if the term ends other than by Release or Abandon.
	Lost() <-chan struct{}

	// Grace is how long the process has to unwind after a loss.
	Grace() time.Duration

	// Release refuses new writes, waits for the answers to those already sent,
	// and then frees the lease for a successor. If ctx ends while a write is
	// unanswered, it abandons the term instead and returns an error.
	Release(ctx context.Context) error

	// Abandon refuses new writes, cancels those in flight and stops renewing.
	// The lease is left to expire. On a term that has ended it does nothing.
	Abandon()
}

// A Cache is a local copy of cluster state that write loops read.
type Cache interface {
	// Run fills the cache and keeps it current until ctx ends. It calls report
	// with nil once the cache may be read, and before that with each reason why
	// it may not.
	Run(ctx context.Context, report func(error)) error

	// CatchUp is called after each win. It returns once the cache reflects
	// every write that was complete when the call began.
	CatchUp(ctx context.Context) error
}
