package lifecycle

import (
	"context"
	"maps"
	"sync"
)

// How groups lead without a lease of their own.
//
// While a group takes part in the term of the process, it counts as one more
// goroutine in the stage of the process's write loops. So everything that waits for
// that stage also waits for the group: the release, the shutdown timeout, and the
// decision whether the process may rejoin. A group can join only while that stage has
// not been cancelled, and both happen under the Runner's mutex.

// A share is a group's part in the term of the process. The guard and the lease
// belong to the process, so a share opens and frees neither.
type share struct {
	Term
	process *stage
	writes  *writeSet
}

func (share) Open()    {}
func (share) Abandon() {}

// Release waits for the group's writes, unless the whole term is ending, whose own
// release waits for them.
func (s share) Release(context.Context) error {
	s.writes.wait(s.process.ctx)
	return nil
}

// shareTerms leads in each term of the process, until the group begins to stop. It
// returns true if it has ended sooner, because the group must be set up again.
func (g *Group) shareTerms() (setUpAgain bool) {
	r := g.runner
	for !g.isStopping() {
		process, begins := r.joinTerm()
		if process == nil {
			g.supervisor.setState(stateStandby, nil)
			select {
			case <-begins:
				g.awaitedTerm.Store(true)
			case <-g.stopping.Done():
			}
			continue
		}
		used := g.leadWithin(process)
		g.awaitedTerm.Store(false)

		r.mu.Lock()
		process.countDown()
		singleUse := g.supervisor.onIdle != nil
		r.mu.Unlock()
		if used && singleUse && !g.isStopping() {
			return true
		}
	}
	return false
}

// joinTerm returns the stage of the process's write loops, which then waits for the
// caller. Between terms it returns a channel that is closed when the next one begins.
func (r *Runner) joinTerm() (process *stage, begins <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if process = r.writers.Load(); process == nil || process.ctx.Err() != nil {
		return nil, r.termBegins
	}
	process.live++
	return process, nil
}

// offerTerm lets groups join a new term, until the returned function is called.
func (r *Runner) offerTerm(writers *stage) (end func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.writers.Store(writers)
	close(r.termBegins)
	r.termBegins = make(chan struct{})
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.writers.Store(nil)
	}
}

// leadWithin runs the group's part of one term, and reports whether it got past the
// catch-up.
func (g *Group) leadWithin(process *stage) (used bool) {
	writers := g.newWriters(share{process.term, process, g.writes}, process.account)
	writers.parent = process
	defer context.AfterFunc(process.ctx, writers.cancel)()
	defer context.AfterFunc(process.finishing, writers.cancelFinishing)()
	if g.lead(writers) {
		g.release(writers)
	}
	return writers.open.Load()
}

// awaitProcessInit holds a group back until the process has opened the guard and run
// its leader init. It reports whether the write loops may start.
func (s *stage) awaitProcessInit() bool {
	if s.parent == nil {
		return true
	}
	select {
	case <-s.parent.initialized:
	case <-s.ctx.Done():
	case <-s.group.stopping.Done():
	}
	return !s.shouldStop()
}

// A writeSet holds the writes of one group that may still land.
type writeSet struct {
	mu      sync.Mutex
	pending map[chan struct{}]bool // each is closed when its write has settled
}

func newWriteSet() *writeSet { return &writeSet{pending: map[chan struct{}]bool{}} }

func (w *writeSet) begin() (settled func()) {
	write := make(chan struct{})
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pending[write] = true
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.pending, write)
		close(write)
	}
}

// wait returns when the writes that have begun so far have settled, or when ctx ends.
// Later ones come from a part of the group that stops later, and may never pause.
func (w *writeSet) wait(ctx context.Context) {
	w.mu.Lock()
	pending := maps.Clone(w.pending)
	w.mu.Unlock()
	for write := range pending {
		select {
		case <-write:
		case <-ctx.Done():
		}
	}
}
