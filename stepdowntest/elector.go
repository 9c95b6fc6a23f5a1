package stepdowntest

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

// grace is the lease duration minus the renew deadline, at the default timings.
const grace = 5 * time.Second

var (
	errLost      = errors.New("lost the Lease: the test took it away")
	errReleased  = errors.New("the lease was released")
	errAbandoned = errors.New("the lease was abandoned")
)

// An elector is a [lifecycle.Elector] whose campaigns end when the test says so. Only
// the test's goroutine uses its fields, apart from the channels.
type elector struct {
	// campaigning can be received from, any number of times, while a campaign is waiting.
	campaigning chan struct{}
	granted     chan *term

	terms int
	last  *term
}

func newElector() *elector {
	return &elector{campaigning: make(chan struct{}), granted: make(chan *term)}
}

func (e *elector) Campaign(ctx context.Context) (lifecycle.Term, error) {
	for {
		select {
		case e.campaigning <- struct{}{}:
		case won := <-e.granted:
			return won, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (*elector) Close(context.Context) error { return nil }

// Simulated tells the Runner that there is no other replica.
func (*elector) Simulated() {}

// grant ends the campaign that is waiting.
func (e *elector) grant() {
	e.terms++
	e.last = &term{identity: fmt.Sprint("test-term-", e.terms), lost: make(chan struct{})}
	e.last.lasts, e.last.end = context.WithCancelCause(context.Background())
	e.granted <- e.last
}

func (e *elector) revoke() { close(e.last.lost) }

func (e *elector) leading() bool { return e.last != nil && e.last.Err() == nil }

type term struct {
	identity string
	lost     chan struct{}
	// lasts ends at a release or when the term is abandoned.
	lasts context.Context
	end   context.CancelCauseFunc
}

func (t *term) Identity() string      { return t.identity }
func (*term) Open()                   {}
func (t *term) Lost() <-chan struct{} { return t.lost }
func (*term) Grace() time.Duration    { return grace }
func (t *term) Abandon()              { t.end(errAbandoned) }

func (t *term) Err() error {
	select {
	case <-t.lost:
		return errLost
	default:
		return context.Cause(t.lasts)
	}
}

func (t *term) Release(context.Context) error {
	err := t.Err()
	t.end(errReleased)
	return err
}
