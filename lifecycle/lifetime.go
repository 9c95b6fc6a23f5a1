package lifecycle

import (
	"context"
	"sync/atomic"
)

// A lifetime says when a set of stages should stop, and how long they have for it.
// The process has one. So do each term and each run of a group, because they can
// stop while the process goes on.
type lifetime struct {
	stopping context.Context
	stop     context.CancelFunc
	deadline *deadline

	// conditionFailed is true if a group's condition stopped it.
	conditionFailed atomic.Bool
}

// newLifetime returns a lifetime that stops when parent ends, at the latest. From
// then on it has the shutdown timeout, or what is left of the process's own.
func (r *Runner) newLifetime(parent context.Context) *lifetime {
	l := &lifetime{deadline: newDeadline(r.deadline)}
	l.stopping, l.stop = context.WithCancel(parent)
	context.AfterFunc(l.stopping, func() { l.deadline.limitTo(r.opts.ShutdownTimeout) })
	return l
}

// end frees the lifetime's contexts and timers.
func (l *lifetime) end() {
	l.deadline.expire()
	l.stop()
}
