// Package driver connects the election to the real world. It owns the mutex, the
// clock and the goroutines: it sends the requests that the pacers say are due, keeps
// a watch open on each lock, and feeds the results back. It makes no decision about
// who may write.
package driver

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/pacing"
	"github.com/stepdown/stepdown/lease/internal/store"
)

// MaxIdle is the longest time between two updates of a running Driver, and so
// between two checks of the condition in [Driver.Await].
const MaxIdle = time.Minute

// Hooks tell the owner of a Driver what happens. They run during an update.
type Hooks struct {
	// Updated runs at the end of every update.
	Updated func(State)
	// Renewed reports the result of each attempt to renew a lock.
	Renewed func(took time.Duration, err error)
	// LeaseWatched reports each version of the Lease that the watch delivers.
	LeaseWatched func(version string)
}

// A Config is what a Driver needs to take part in an election.
type Config struct {
	Timings pacing.Timings
	// Locks are in the order of [store.Connection.Stores].
	Locks []election.LockConfig
	Dead  election.Dead
	// Self turns the kubelet's proof on. It has what this process knows of its container.
	Self    *election.Container
	Connect store.ConnectFunc
	// Random returns numbers in [0, 1) for jitter.
	Random func() float64
}

// A Driver runs one [election.Candidate]. Its methods are safe for concurrent use.
type Driver struct {
	hooks              Hooks
	goroutines, events sync.WaitGroup

	// These are set once, by Start. ctx lasts until Close.
	timings pacing.Timings
	logger  klog.Logger
	ctx     context.Context
	cancel  context.CancelFunc

	// mu guards the fields below. Only update takes it, and never holds it during
	// I/O. It is a channel because testing/synctest cannot advance its
	// clock while a goroutine waits for a sync.Mutex.
	mu        chan struct{}
	candidate *election.Candidate
	locks     []*lock
	pool      *store.Pool
	timer     *time.Timer
	inFlight  map[*election.Request]struct{}
	health    health
	// pods is nil unless the kubelet's proof is on.
	pods *pods
	// running is set from Start until Close.
	running, closed bool
	// nextUpdate is the earliest time that has been asked for with State.UpdateAt.
	nextUpdate time.Time
	// changed, if anyone is waiting, is closed by the next update.
	changed chan struct{}
}

// New returns a Driver whose candidate has no locks until Start.
func New(hooks Hooks) *Driver {
	return &Driver{
		hooks: hooks, mu: make(chan struct{}, 1),
		candidate: &election.Candidate{}, inFlight: map[*election.Request]struct{}{},
	}
}

// Start begins to follow the locks. It takes the logger and other values from ctx,
// and ignores its cancellation. That logger must never block. After Close, Start does
// nothing.
func (d *Driver) Start(ctx context.Context, cfg Config) {
	d.Update(func(State) {
		if d.closed {
			return
		}
		d.timings, d.logger = cfg.Timings, klog.FromContext(ctx)
		d.ctx, d.cancel = context.WithCancel(context.WithoutCancel(ctx))
		d.candidate = election.NewCandidate(cfg.Timings.Timings, cfg.Locks, cfg.Dead)
		d.pool = store.NewPool(d.ctx, cfg.Connect, cfg.Timings.RequestTimeout(), d.restartWatches)
		d.timer = time.AfterFunc(MaxIdle, func() { d.Update(func(State) {}) })
		d.running = true

		// Every lock is watched from the start, and not only when its turn comes, so
		// that after a leader's crash they all expire together.
		for i, decisions := range d.candidate.Locks() {
			l := &lock{Lock: decisions, pacer: pacing.New(decisions, cfg.Timings, cfg.Random), index: i, restartWatch: func() {}}
			d.locks = append(d.locks, l)
			d.goroutines.Go(func() { d.watch(l) })
		}
		if cfg.Self != nil {
			d.pods = &pods{}
			d.watchOwnPod(*cfg.Self)
		}
	})
}

// Update runs change with exclusive access to the election's state, and then sends
// the requests that have become due. A term whose deadline has passed is ended
// first, so change sees the truth even if the timer is late. change must not block.
func (d *Driver) Update(change func(State)) { d.update(change, true) }

// Await calls done as part of an update, now and after every later update, until it
// returns true or ctx ends. It reports whether done returned true.
func (d *Driver) Await(ctx context.Context, done func(State) bool) (isDone bool) {
	for {
		var changed chan struct{}
		// This update wakes nobody, or two waiters would keep waking each other.
		d.update(func(s State) {
			if d.changed == nil {
				d.changed = make(chan struct{})
			}
			isDone, changed = done(s), d.changed
		}, false)
		if isDone {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}

func (d *Driver) update(change func(State), wakeWaiters bool) {
	d.mu <- struct{}{}
	defer func() { <-d.mu }()
	s := State{Candidate: d.candidate, Now: time.Now(), Timings: d.timings, Logger: d.logger, driver: d}
	if !s.Now.Before(d.nextUpdate) {
		d.nextUpdate = s.Now.Add(MaxIdle)
	}
	d.candidate.Expire(s.Now)
	change(s)
	s.Candidate = d.candidate // Start replaces it
	d.candidate.Advance(s.Now)
	d.hooks.Updated(s)
	if d.running {
		d.checkHealth(s)
		if d.pods != nil {
			d.followRival(s)
		}
		d.timer.Reset(time.Until(d.sendDue(s)))
	}

	if wakeWaiters && d.changed != nil {
		close(d.changed)
		d.changed = nil
	}
}

// AwaitRelease waits for a release of the locks to finish, if one has begun. It
// allows one renew deadline from the end of the quiet period, and then leaves the
// locks to expire.
func (d *Driver) AwaitRelease(ctx context.Context) (err error) {
	var deadline time.Time
	d.Update(func(s State) {
		deadline = s.Now.Add(max(0, s.QuietUntil().Sub(s.Now)) + d.timings.RenewDeadline)
	})
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	if d.Await(ctx, func(s State) bool { return !s.Releasing() }) {
		return nil
	}
	d.Update(func(s State) {
		if l := s.GiveUpRelease(); l != nil {
			cause := s.LastError(l)
			if s.Now.Before(s.QuietUntil()) {
				cause = errors.New("a write with an uncertain outcome may still land")
			}
			err = fmt.Errorf("could not release the %s, so a successor may have to wait for it to expire: %w", l.Name(), cause)
		}
	})
	return err
}

// Close stops sending requests, waits briefly for Events to be posted, and closes
// the connections. It leaves the locks as they are.
func (d *Driver) Close(ctx context.Context) {
	var wasRunning bool
	d.Update(func(State) { wasRunning, d.running, d.closed = d.running, false, true })
	if !wasRunning {
		return
	}
	d.timer.Stop()
	d.AwaitEvents(ctx)
	d.cancel()
	// Do not wait for ever, because a credential plugin can ignore its context.
	waitAtMost(ctx, &d.goroutines, time.Second)
}

func waitAtMost(ctx context.Context, group *sync.WaitGroup, limit time.Duration) {
	done := make(chan struct{})
	go func() {
		group.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(limit):
	case <-ctx.Done():
	}
}
