// Package ctrlruntime runs a controller-runtime operator under stepdown.
//
// [NewManager] takes the place of ctrl.NewManager. Controllers, webhooks, health
// checks, indexers and event recorders are set up as before, while stepdown owns
// the Lease and the order:
//
//   - Servers and webhooks are first up and last down, on every replica.
//   - The cache and the controllers' queues are warm on standbys, and the cache
//     catches up after a win.
//   - Controllers, and runnables that do not say otherwise, are named write
//     loops. The Lease is held until they have returned.
//   - The manager's clients and config can write only while this process leads.
//     Event recorders are not guarded.
//
// Code that has to write on a standby needs a client of its own, made from the
// config that was passed to NewManager.
package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cluster"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/recorder"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/lifecycle"
)

// A Manager is a [manager.Manager] whose runnables a [stepdown.Operator] runs.
type Manager interface {
	manager.Manager

	// Main is Start for a process of its own. It handles signals, and exits with
	// the right code instead of returning. A program that calls it must not call
	// ctrl.SetupSignalHandler, whose own exit would come first.
	Main(ctx context.Context)

	// Operator takes loops, leader init and collectors that are not runnables.
	Operator() *stepdown.Operator

	// private lets later releases add methods.
	private()
}

type adapter struct {
	// Manager makes the clients and the cache. It is never started.
	manager.Manager

	op        *stepdown.Operator
	cache     *managerCache
	runnables *runnables
	base      manager.BaseContextFunc

	// events makes the event recorders. It is not guarded, because they write in the
	// background, also on standbys and after the release.
	events cluster.Cluster

	webhooks      webhook.Server
	serveWebhooks func()
}

// NewManager returns a Manager for the cluster of cfg, or of own if cfg is nil.
//
// The election, the addresses and the shutdown timeout that opts gives are
// carried over, so own may be empty. Unless own.LeaderElect says otherwise, there
// is an election if opts asks for one or own names the Lease. Options that
// disagree, or that stepdown cannot honour, are an error that wraps
// lifecycle.ErrUsage.
func NewManager(cfg *rest.Config, opts manager.Options, own stepdown.Options) (Manager, error) {
	if cfg != nil {
		own.Config = cfg
	}
	if err := errors.Join(translate(opts, &own), own.Complete()); err != nil {
		return nil, err
	}
	log.SetLogger(klog.Background()) // which does nothing if the program has set one
	if err := translateFilter(opts.Metrics, &own); err != nil {
		return nil, err
	}
	op, err := stepdown.New(own)
	if err != nil {
		return nil, err
	}

	m := &adapter{op: op, cache: newManagerCache(), base: opts.BaseContext, webhooks: opts.WebhookServer}
	if m.Manager, err = manager.New(op.Config, m.cache.instrument(withoutElectionOrServers(opts))); err != nil {
		return nil, fmt.Errorf("making the manager: %w", err)
	}
	m.events, err = cluster.New(own.Config, func(o *cluster.Options) {
		o.Scheme, o.Logger = m.GetScheme(), m.GetLogger()
		o.EventBroadcaster = opts.EventBroadcaster //nolint:staticcheck // deprecated, and still honoured by the manager
	})
	if err != nil {
		return nil, fmt.Errorf("making the event recorders: %w", err)
	}

	m.runnables = newRunnables(op, m.cache)
	m.cache.onStart = func(ctx context.Context) { lifecycle.Go(ctx, nameEvents, m.events.Start) }
	m.cache.onSync = m.runnables.withCache.open
	if m.webhooks == nil {
		m.webhooks = webhook.NewServer(webhook.Options{})
	}
	m.serveWebhooks = sync.OnceFunc(func() { m.runnables.add(m.webhooks) })
	return m, serveExtras(op, opts)
}

func (m *adapter) private()                     {}
func (m *adapter) Operator() *stepdown.Operator { return m.op }
func (m *adapter) Elected() <-chan struct{}     { return m.runnables.elected }

func (m *adapter) Start(ctx context.Context) error {
	ctx, done := m.prepare(ctx)
	defer done()
	return m.op.Run(ctx)
}

func (m *adapter) Main(ctx context.Context) {
	ctx, done := m.prepare(ctx)
	defer done()
	m.op.Main(ctx)
}

// prepare gives ctx the manager's logger, and the values and the end of its
// base context.
func (m *adapter) prepare(ctx context.Context) (_ context.Context, done func() bool) {
	m.runnables.markStarted()
	base := context.Background()
	if m.base != nil {
		base = m.base()
	}
	ctx = withBase{ctx, context.WithoutCancel(base)}
	if _, err := logr.FromContext(ctx); err != nil {
		ctx = logr.NewContext(ctx, m.GetLogger())
	}
	return ctx, context.AfterFunc(base, func() { m.op.Stop("the manager's base context has ended") })
}

type withBase struct {
	context.Context
	base context.Context
}

func (c withBase) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.base.Value(key)
}

func (m *adapter) Add(runnable manager.Runnable) error {
	if runnable == nil {
		return errors.New("cannot add a nil runnable: pass one that is not nil")
	}
	if !m.runnables.add(runnable) {
		return errors.New("cannot add a runnable: the manager is shutting down")
	}
	return nil
}

// GetWebhookServer has the server run only once it is asked for, as the stock
// manager does.
func (m *adapter) GetWebhookServer() webhook.Server {
	m.serveWebhooks()
	return m.webhooks
}

func (m *adapter) AddHealthzCheck(name string, check healthz.Checker) error {
	return m.op.Metrics.AddLiveCheck(name, check)
}

func (m *adapter) AddReadyzCheck(name string, check healthz.Checker) error {
	return m.op.Metrics.AddReadyCheck(name, check)
}

func (m *adapter) AddMetricsServerExtraHandler(path string, handler http.Handler) error {
	return m.op.Metrics.Handle(path, handler)
}

func (m *adapter) GetEventRecorder(name string) recorder.EventRecorder {
	return m.events.GetEventRecorder(name)
}

func (m *adapter) GetEventRecorderFor(name string) record.EventRecorder {
	return m.events.GetEventRecorderFor(name) //nolint:staticcheck // deprecated, and still part of the interface
}
