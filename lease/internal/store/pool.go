package store

import (
	"context"
	"errors"
	"sync"
	"time"
)

// errReplaced is the cause that ends the context of a connection that was replaced.
var errReplaced = errors.New("the connection was replaced")

// A ConnectFunc makes a Connection that lasts until ctx ends.
type ConnectFunc func(ctx context.Context) (*Connection, error)

// A Pool has one current connection, and keeps the ones that it replaced open until
// their requests have timed out. It is not safe for concurrent use.
type Pool struct {
	ctx            context.Context
	connect        ConnectFunc
	requestTimeout time.Duration
	onSwitch       func()

	current *LazyConnection
}

// A LazyConnection is built on first use, because building a client reads
// certificate files, and the Pool's caller holds a mutex.
type LazyConnection struct {
	// Get returns the same result every time, and is safe for concurrent use.
	Get func() (*Connection, error)

	close context.CancelCauseFunc
	// answered is set once the server has answered on this connection.
	answered bool
	// closeTimer runs from when the connection is replaced.
	closeTimer *time.Timer
}

// NewPool returns a Pool whose connections all close when ctx ends. It calls
// onSwitch whenever another connection becomes the current one.
func NewPool(ctx context.Context, connect ConnectFunc, requestTimeout time.Duration, onSwitch func()) *Pool {
	p := &Pool{ctx: ctx, connect: connect, requestTimeout: requestTimeout, onSwitch: onSwitch}
	p.current = p.newConnection()
	return p
}

// Current is the connection for new requests and watches.
func (p *Pool) Current() *LazyConnection { return p.current }

// Reconnect replaces the current connection with a new one.
func (p *Pool) Reconnect() { p.switchTo(p.newConnection()) }

// Answered records that the server has answered on c. If c has answered before its
// replacement did, then it was only slow, and a new connection with its handshakes
// is slower still. In that case c becomes current again, if maySwitch allows it.
func (p *Pool) Answered(c *LazyConnection, maySwitch bool) {
	c.answered = true
	if maySwitch && !p.current.answered && c.closeTimer.Stop() {
		p.switchTo(c)
	}
}

func (p *Pool) newConnection() *LazyConnection {
	ctx, cancel := context.WithCancelCause(p.ctx)
	return &LazyConnection{Get: sync.OnceValues(func() (*Connection, error) { return p.connect(ctx) }), close: cancel}
}

func (p *Pool) switchTo(next *LazyConnection) {
	last := p.current
	last.closeTimer = time.AfterFunc(p.requestTimeout, func() { last.close(errReplaced) })
	p.current = next
	p.onSwitch()
}
