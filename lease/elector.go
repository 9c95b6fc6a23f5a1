package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/conn"
	"github.com/stepdown/stepdown/internal/logqueue"
	"github.com/stepdown/stepdown/internal/pod"
	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lease/internal/driver"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/pacing"
	"github.com/stepdown/stepdown/lease/internal/statedir"
	"github.com/stepdown/stepdown/lease/internal/store"
	"github.com/stepdown/stepdown/lifecycle"
)

// logFlushTimeout is how long Campaign, Release and Close wait for their log lines to
// be written. That keeps them in order with the caller's, unless the log is blocked.
const logFlushTimeout = 250 * time.Millisecond

var errClosed = errors.New("the elector is closed: make a new one")

// An Elector campaigns for one Lease. A process may have several, for different
// Leases. Only one call of Campaign or FreePredecessor may run at a time. Everything
// else is safe for concurrent use.
type Elector struct {
	opts Options
	// host is the first part of each identity.
	host    string
	metrics metrics

	// The simulation replaces these, which are all the network access and all the
	// randomness that can affect a decision.
	inspect func(context.Context) (pacing.Timings, error)
	connect store.ConnectFunc
	random  func() float64

	// self is nil unless Options.WatchHolderPod is set.
	self *election.Container

	// Only the preparation uses these, and once that has ended, only Campaign.
	started, stateDirOpened bool
	stateDir                *statedir.Dir
	dead                    election.Dead
	// preparation is nil unless FreePredecessor had something to do.
	preparation atomic.Pointer[preparation]

	// closing ends when Close is called, with errClosed as its cause.
	closing      context.Context
	beginClosing context.CancelCauseFunc

	// runner is that of the latest campaign. It is never nil.
	runner atomic.Pointer[scope.Runner]

	logs        logqueue.Queue
	refusals    refusalLog
	connections *conn.Checker

	// driver holds the election's state, and the mutex that guards it.
	driver *driver.Driver
	// term is the term under way, or nil. Access it only in a driver update.
	term *term
	// standbyWrites are the writes in flight that WriteBeforeFirstTerm allowed. Access
	// them only in a driver update.
	standbyWrites map[*work]struct{}
	// warnedOfCoordination is also for driver updates only.
	warnedOfCoordination bool
}

var _ lifecycle.Elector = (*Elector)(nil)

// Of returns the Elector that elector is or embeds, or nil if there is none.
func Of(elector lifecycle.Elector) *Elector {
	if embeds, ok := elector.(interface{ embedded() *Elector }); ok {
		return embeds.embedded()
	}
	return nil
}

func (e *Elector) embedded() *Elector { return e }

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
	host := cmp.Or(opts.Identity, os.Getenv(store.PodNameVariable))
	if host == "" {
		var err error
		if host, err = os.Hostname(); err != nil {
			return nil, fmt.Errorf("finding the host name for the identity: %w: set %s instead", err, store.PodNameVariable)
		}
	}
	cluster := store.NewCluster(cfg, store.Config{Namespace: opts.Namespace, LeaseName: opts.Name, LegacyConfigMap: opts.LegacyConfigMap, Labels: opts.Labels})
	e := newElector(opts, host)
	e.inspect = func(ctx context.Context) (pacing.Timings, error) {
		if cluster.SharesTransport() {
			klog.FromContext(ctx).Info("Warning: the config has a custom Transport, so the election shares the program's connections and is slower to leave a broken one: use Config.Wrap or Config.Dial instead")
		}
		return inspectCluster(ctx, cluster, opts)
	}
	e.connect = cluster.Connect
	if opts.WatchHolderPod {
		e.self = &election.Container{
			Pod:  election.Pod{Namespace: cmp.Or(pod.Namespace(), opts.Namespace), Name: os.Getenv(store.PodNameVariable), UID: types.UID(pod.UID())},
			Name: opts.ContainerName, AliveAt: pod.ProcessStart().UnixMicro(),
		}
	}
	if server, _, err := rest.DefaultServerUrlFor(cfg); err == nil { // on an error, Campaign fails
		e.connections = conn.NewChecker(conn.Config{Server: server, WatchLease: cluster.WatchLeaseOver, Replaced: e.metrics.replacedConnections.Inc})
	}
	return e, nil
}

func newElector(opts Options, host string) *Elector {
	e := &Elector{opts: opts, host: host, metrics: newMetrics(opts.Name), random: rand.Float64, standbyWrites: map[*work]struct{}{}}
	e.runner.Store(new(scope.Runner(scope.NoRunner{})))
	e.closing, e.beginClosing = context.WithCancelCause(context.Background())
	e.connections = conn.NewChecker(conn.Config{})
	e.driver = driver.New(driver.Hooks{
		LeaseWatched: func(version string) { e.connections.Watched(version) },
		Renewed:      e.metrics.observeRenewal,
		Updated: func(s driver.State) {
			e.warnIfCoordinated(s)
			if e.term != nil && e.term.state.Err() != nil {
				e.term.reportEnd(s)
				e.term = nil
			}
		},
	})
	return e
}

// warnIfCoordinated says once that the Lease asks for coordinated leader election, in which
// the API server picks the holder.
func (e *Elector) warnIfCoordinated(s driver.State) {
	if e.warnedOfCoordination || len(s.Locks()) == 0 {
		return
	}
	if lease, ok := s.Locks()[0].View().Object.(*coordinationv1.Lease); ok && (lease.Spec.Strategy != nil || lease.Spec.PreferredHolder != nil) {
		e.warnedOfCoordination = true
		s.Logger.Info("Warning: the Lease has a strategy or a preferred holder, which stepdown ignores: remove them, and any LeaseCandidates for it")
	}
}

// Campaign waits until this process holds the Lease, and the legacy lock if
// there is one. The term is renewed until it is released or abandoned, even if
// ctx ends. Guarded writes are refused until the term is opened.
//
// Each term has a new identity. Call Campaign again only when all the work of the
// last term has stopped, because a Lease that still names that term is taken at
// once. If that term ended with work in flight, the next one begins no sooner than
// another replica's could. If it was released or
// abandoned without ever being opened, the other replicas get to try first.
//
// Campaign does not wait for a log that is blocked, and returns an error if the
// Elector is closed.
func (e *Elector) Campaign(ctx context.Context) (lifecycle.Term, error) {
	if err := context.Cause(e.closing); err != nil {
		return nil, err
	}
	defer e.logs.Flush(logFlushTimeout)

	e.runner.Store(new(scope.From(ctx)))
	e.refusals.setFallback(e.logger(ctx))
	caller := ctx
	ctx, interrupt := context.WithCancelCause(ctx)
	defer interrupt(nil)
	defer context.AfterFunc(e.closing, func() { interrupt(errClosed) })()
	if limit := e.opts.AcquireTimeout; limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, limit, fmt.Errorf("not elected within the acquire timeout of %v", limit))
		defer cancel()
	}
	if err := e.endPreparation(ctx); err != nil {
		return nil, canceledOr(caller, fmt.Errorf("starting the election: %w", err))
	}
	if !e.started {
		if err := e.start(ctx); err != nil {
			return nil, canceledOr(caller, err)
		}
	}

	for {
		c := campaign{elector: e, identity: e.host + "_" + string(uuid.NewUUID())}
		switch won, err := c.run(ctx); {
		case err == nil:
			scope.From(ctx).Won(scope.Notice{Predecessor: won.predecessor, RecordEvent: won.postHandoverEvent, Account: won})
			return won, nil
		case !errors.Is(err, errStoodAside):
			return nil, canceledOr(caller, err)
		}
	}
}

// canceledOr returns context.Canceled if ctx was cancelled, and otherwise err. A
// caller that asked to stop does not need to hear what was interrupted.
func canceledOr(ctx context.Context, err error) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return err
}

// start does the work that New leaves to FreePredecessor or the first campaign, because
// it needs the API server and the caller's logger.
func (e *Elector) start(ctx context.Context) error {
	logger := e.logger(ctx)
	ctx = klog.NewContext(ctx, logger)
	timings, err := e.inspect(ctx)
	if err != nil {
		return err
	}
	e.openStateDir(logger)
	e.connections.Start(logger, timings.LeaseDuration)
	e.driver.Start(ctx, driver.Config{
		Timings: timings, Locks: e.opts.locks(), Dead: e.dead, Self: e.self,
		Connect: e.connect, Random: e.random,
	})
	e.started = true
	return nil
}

// logger returns the logger in ctx, changed so that it never blocks.
func (e *Elector) logger(ctx context.Context) klog.Logger {
	return e.logs.Wrap(klog.FromContext(ctx).WithName("elector").WithValues("lease", e.opts.leaseName()))
}

// Close stops the Elector. A Campaign that is under way returns an error. A term that
// is under way is abandoned, not released, and its Lost channel is closed. If a
// campaign was interrupted while a write to the Lease was unanswered, Close spends up
// to one renew deadline making sure that the write does not leave the Lease held. It
// also gives [Elector.FreePredecessor] up to a second to finish, and waits briefly for
// Events to be recorded.
//
// The state directory stays locked until the process exits.
func (e *Elector) Close(ctx context.Context) error {
	defer e.logs.Flush(logFlushTimeout)
	e.beginClosing(errClosed)
	e.driver.Update(func(s driver.State) {
		s.Withdraw(s.Now)
		if e.term != nil {
			e.term.state.Abandon(s.Now, errClosedInTerm)
		}
	})
	err := e.driver.AwaitRelease(ctx)
	e.awaitFreed(ctx)
	checksEnded := e.connections.Close()
	e.driver.Close(ctx)
	select {
	case <-checksEnded:
	case <-time.After(time.Second): // a credential plugin can ignore its context
	case <-ctx.Done():
	}
	return err
}
