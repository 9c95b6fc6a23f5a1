package lifecycle

import (
	"context"
	"time"
)

// unopposed is the Elector, and the only Term, of a Runner without an election.
type unopposed struct{}

func (u unopposed) Campaign(context.Context) (Term, error) { return u, nil }
func (unopposed) Close(context.Context) error              { return nil }
func (unopposed) Identity() string                         { return "" }
func (unopposed) Open()                                    {}
func (unopposed) Err() error                               { return nil }
func (unopposed) Lost() <-chan struct{}                    { return nil }
func (unopposed) Grace() time.Duration                     { return 0 }
func (unopposed) Release(context.Context) error            { return nil }
func (unopposed) Abandon()                                 {}
