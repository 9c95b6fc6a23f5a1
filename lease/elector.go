package lease

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// reminderInterval is how often a campaign repeats what it is waiting for.
const reminderInterval = time.Minute

// An Elector campaigns for one Lease. A process may have several, for different
// Leases. Campaign and Close must not be called concurrently; everything else
// may be.
type Elector struct {
	opts    Options
	host    string
	metrics metrics

	// The way to the cluster, and the only randomness that affects a decision.
	survey  func(context.Context) (timings, error)
	connect func(life context.Context) (*connection, error)
	jitter  func() float64

	// Set by the first Campaign.
	timings  timings
	logger   klog.Logger
	life     context.Context
	die      context.CancelFunc
	stateDir *stateDir

	goroutines, events sync.WaitGroup

	// turn is a mutex that can be waited for with a timeout. It guards the rest,
	// is taken only by update, and is never held across I/O or logging.
	turn    chan struct{}
	changed chan struct{}
	after   []func()

	locks    []*lock // in the order of taking
	link     *link
	timer    *time.Timer
	inFlight map[*request]struct{}
	closed   bool

	// candidate is the identity that is campaigning, if one is.
	candidate string
	// unwinding is set while the locks are being let go, last first.
	unwinding bool
	term      *term // the current or the last
	// ended are identities that will never write again, oldest first.
	ended []string
	// quietUntil is when writes cut off by a loss have had their margin. Before
	// then the locks may be taken again, but no term begins and none is let go.
	quietUntil time.Time
}

var _ lifecycle.Elector = (*Elector)(nil)

// New checks opts, and makes no request. Mistakes in opts wrap [lifecycle.ErrUsage].
//
// cfg must not be a guarded config. The Elector makes its own connection and
// rate limiter from it.
func New(cfg *rest.Config, opts Options) (*Elector, error) {
	if err := opts.validate(); err != nil {
		return nil, err
	}
	if cfg == nil {
		return nil, fmt.Errorf("%w: the REST config is nil: load one first", lifecycle.ErrUsage)
	}
	host := os.Getenv(podNameVariable)
	if host == "" {
		var err error
		if host, err = os.Hostname(); err != nil {
			return nil, fmt.Errorf("finding the host name for the identity: %w: set %s instead", err, podNameVariable)
		}
	}
	cluster := newCluster(cfg, opts)
	e := newElector(opts, host)
	e.survey, e.connect = cluster.survey, cluster.connect
	return e, nil
}

func newElector(opts Options, host string) *Elector {
	return &Elector{
		opts: opts, host: host, metrics: newMetrics(opts.Name), jitter: rand.Float64,
		turn: make(chan struct{}, 1), inFlight: map[*request]struct{}{},
	}
}

func (e *Elector) leaseName() string { return e.opts.Namespace + "/" + e.opts.Name }

// Campaign waits until this process holds the Lease, and the legacy lock if
// there is one. The term is renewed, whatever becomes of ctx, until it is
// released or abandoned. Guarded writes are refused until it is opened.
//
// Each term has a new identity. Call Campaign again only once all the work of
// the last term has stopped, since a Lease that still names it is taken at once.
// If that term ended with guarded writes in flight, the next begins no sooner
// than lease duration minus renew deadline after it, as a successor's would.
func (e *Elector) Campaign(ctx context.Context) (lifecycle.Term, error) {
	if limit := e.opts.AcquireTimeout; limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, limit, fmt.Errorf("not elected within the acquire timeout of %v", limit))
		defer cancel()
	}
	if err := e.prepare(ctx); err != nil {
		return nil, stopOr(ctx, err)
	}

	identity := e.host + "_" + string(uuid.NewUUID())
	e.stateDir.record(e.logger, identity)
	e.update(func(time.Time) {
		for _, l := range e.locks {
			l.become(identity, e.unwinding)
		}
		e.candidate, e.unwinding = identity, false
	})

	won, err := e.awaitVictory(ctx)
	if err != nil {
		e.update(func(time.Time) {
			e.candidate = ""
			e.markEnded(identity)
			e.unwind()
		})
		return nil, stopOr(ctx, err)
	}
	return won, nil
}

// stopOr reports a cancellation as itself, whatever it interrupted.
func stopOr(ctx context.Context, err error) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return err
}

// prepare starts the Elector on its first campaign, and checks on later ones
// that the last term is over.
func (e *Elector) prepare(ctx context.Context) error {
	var err error
	e.update(func(time.Time) {
		switch {
		case e.closed:
			err = errors.New("the elector is closed: make a new one")
		case e.leading():
			err = errors.New("the last term has not ended: release or abandon it first")
		case e.term != nil:
			e.markEnded(e.term.identity)
		}
	})
	if err != nil || e.life != nil {
		return err
	}
	return e.start(ctx)
}

func (e *Elector) start(ctx context.Context) error {
	logger := klog.FromContext(ctx).WithName("elector").WithValues("lease", e.leaseName())
	ctx = klog.NewContext(ctx, logger)
	t, err := e.survey(ctx)
	if err != nil {
		return err
	}
	e.stateDir = openStateDir(logger, e.opts)

	e.update(func(time.Time) {
		e.timings, e.logger = t, logger
		e.life, e.die = context.WithCancel(context.WithoutCancel(ctx))
		e.ended = e.stateDir.predecessors()
		e.reconnect()
		e.addLock("Lease "+e.leaseName(), false)
		if name := e.opts.LegacyConfigMap; name != "" {
			// It is watched from the start, so that after a crash both locks
			// expire together.
			e.addLock("ConfigMap "+e.opts.Namespace+"/"+name, e.opts.LegacyStyle == ForLife)
		}
	})
	return nil
}

func (e *Elector) awaitVictory(ctx context.Context) (won *term, err error) {
	var current, said struct{ lock, reason string }
	saidAt := time.Now()
	look := func(now time.Time) bool {
		for _, l := range e.locks {
			if err = l.view.unusable; err != nil {
				return true
			}
		}
		// A new obstacle is said at once. Failed requests have their own lines.
		obstructed := true
		switch l := e.blockingLock(); {
		case l == nil && !now.Before(e.quietUntil):
			won = e.beginTerm()
			return true
		case l == nil:
			current.lock, current.reason = e.locks[0].name, "it is held again, but writes that the last term cancelled may still land"
		case l.view.known && !l.free(now):
			current.lock, current.reason = l.name, l.view.obstacle()
		default:
			current.lock, current.reason = l.name, fmt.Sprint("requests for it have not succeeded: ", l.trouble())
			obstructed = false
		}
		if obstructed && current != said || now.Sub(saidAt) >= reminderInterval {
			said, saidAt = current, now
			e.note("Waiting for the lock", "lock", said.lock, "reason", said.reason)
		}
		return false
	}
	if !e.await(ctx, look) {
		return nil, fmt.Errorf("%w: waiting for the %s: %s", context.Cause(ctx), current.lock, current.reason)
	}
	return won, err
}

// blockingLock is the lock that a campaign is waiting for, or nil.
func (e *Elector) blockingLock() *lock {
	if i := slices.IndexFunc(e.locks, func(l *lock) bool { return !l.view.known }); i >= 0 {
		return e.locks[i]
	}
	if i := slices.IndexFunc(e.locks, func(l *lock) bool { return l.state != holding }); i >= 0 {
		return e.locks[i]
	}
	return nil
}

func (e *Elector) markEnded(identity string) {
	if !slices.Contains(e.ended, identity) {
		e.ended = appendBounded(e.ended, identity)
	}
}

// Close ends the Elector's work. A term that is still alive is abandoned, not
// released. If a campaign was interrupted with a write unanswered, Close makes
// sure, for up to one renew deadline, that the write does not leave the Lease
// held by nobody. It then waits briefly for Events to be recorded.
//
// The lock on the state directory is kept until the process dies.
func (e *Elector) Close(ctx context.Context) error {
	var last *term
	e.update(func(time.Time) { last = e.term })
	if last != nil {
		last.Abandon()
	}

	var err error
	if e.life != nil {
		err = e.awaitUnwound(ctx)
	}
	e.update(func(time.Time) { e.closed = true })
	if e.life != nil {
		wait(ctx, &e.events, eventFlush)
		e.die()
		wait(ctx, &e.goroutines, time.Second) // a credential plugin, for one, can ignore its context
	}
	return err
}

func wait(ctx context.Context, group *sync.WaitGroup, limit time.Duration) {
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
