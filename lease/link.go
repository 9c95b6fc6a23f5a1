package lease

import (
	"context"
	"slices"
	"sync"
	"time"
)

// A link is one connection. It is made on first use, outside the turn.
type link struct {
	connection func() (*connection, error)
	close      context.CancelFunc

	// proven is set once the server has answered on it.
	proven bool
	// retirement closes a link that is no longer in use, once its requests have
	// had their time.
	retirement *time.Timer
}

func (e *Elector) reconnect() {
	life, closeLink := context.WithCancel(e.life)
	e.use(&link{connection: sync.OnceValues(func() (*connection, error) { return e.connect(life) }), close: closeLink})
}

// use moves later requests, and the watches, to next.
func (e *Elector) use(next *link) {
	if last := e.link; last != nil {
		last.retirement = time.AfterFunc(e.timings.attemptTimeout(), last.close)
	}
	e.link = next
	for _, l := range e.locks {
		l.restartWatch()
	}
}

// answeredOn goes back to a link that answers before its replacement does. It was
// only slow, and a new one, with its handshakes, is slower still. A last chance
// has no time for a slow one, though.
func (e *Elector) answeredOn(l *link) {
	l.proven = true
	if !e.link.proven && !slices.ContainsFunc(e.locks, (*lock).onLastChance) && l.retirement.Stop() {
		e.use(l)
	}
}
