package lifecycle

import (
	"context"
	"time"
)

// noElection stands in for the Elector when leader election is off. It wins
// immediately, and is also the Term, which is never lost.
type noElection struct{}

func (e noElection) Campaign(context.Context) (Term, error) { return e, nil }
func (noElection) Close(context.Context) error              { return nil }
func (noElection) Identity() string                         { return "" }
func (noElection) Open()                                    {}
func (noElection) Err() error                               { return nil }
func (noElection) Lost() <-chan struct{}                    { return nil }
func (noElection) Grace() time.Duration                     { return 0 }
func (noElection) Release(context.Context) error            { return nil }
func (noElection) Abandon()                                 {}
