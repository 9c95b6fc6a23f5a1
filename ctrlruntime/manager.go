package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cluster"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/recorder"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/stepdown/stepdown"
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

	// Unguarded returns a view of the manager whose client, HTTP client and config
	// can write on any replica at any time. Pass it to a library that has to write
	// on standbys, such as a certificate rotator. Nothing keeps such writes apart
	// from the leader's. Everything else is shared with the manager.
	Unguarded() manager.Manager

	// private lets later releases add methods.
	private()
}

type adapter struct {
	stock

	// Provider is embedded, and its methods are not written out, because the result
	// of GetEventRecorder has a different type in each release of controller-runtime.
	recorder.Provider

	op          *stepdown.Operator
	runnables   *runnables
	base        manager.BaseContextFunc
	unguarded   func() manager.Manager
	ready, live *checks

	webhooks      webhook.Server
	serveWebhooks func()
}

// stock is a stock manager that makes the clients and the cache, and is never
// started. The extra level of embedding lets Provider's methods take precedence.
type stock struct{ manager.Manager }

// NewManager returns a Manager for the cluster of cfg, or of own if cfg is nil.
//
// The election, the addresses and the shutdown timeout that opts gives are
// carried over, so own may be empty. Unless own.LeaderElect says otherwise, there
// is an election if opts asks for one or own names the Lease. Options that
// disagree, or that it would be unsafe to honour, are an error that wraps
// lifecycle.ErrUsage.
func NewManager(cfg *rest.Config, opts manager.Options, own stepdown.Options) (Manager, error) {
	if cfg != nil {
		own.Config = cfg
	}
	if err := errors.Join(own.Complete(), translate(opts, &own)); err != nil {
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

	caches, clients := newCaches(), newClientFactory(opts)
	opts.NewCache, opts.NewClient = caches.newPrimary(opts.NewCache), clients.newPrimary
	if err := wrapHTTPClients(&opts, op); err != nil {
		return nil, err
	}
	inner, err := manager.New(op.Config, withoutElectionOrServers(opts))
	if err != nil {
		return nil, fmt.Errorf("making the manager: %w", err)
	}
	events, err := newEventSender(op.UnguardedConfig, func(o *cluster.Options) {
		o.Scheme, o.Logger = inner.GetScheme(), inner.GetLogger()
		o.EventBroadcaster = opts.EventBroadcaster //nolint:staticcheck // deprecated, and still honoured by the manager
	})
	if err != nil {
		return nil, err
	}
	op.Serve(nameEvents, events.run)

	m := &adapter{
		stock: stock{inner}, Provider: events.cluster,
		op: op, runnables: newRunnables(op, caches, inner.GetScheme()), base: opts.BaseContext, webhooks: opts.WebhookServer,
		ready: newChecks(op.Metrics.AddReadyCheck), live: newChecks(op.Metrics.AddLiveCheck),
	}
	m.unguarded = sync.OnceValue(func() manager.Manager { return m.newUnguarded(op.UnguardedConfig, clients) })
	if m.webhooks == nil {
		m.webhooks = webhook.NewServer(webhook.Options{})
	}
	m.serveWebhooks = sync.OnceFunc(func() { m.runnables.add(m.webhooks) })
	return m, serveExtras(op, opts)
}

func (m *adapter) private()                     {}
func (m *adapter) Operator() *stepdown.Operator { return m.op }
func (m *adapter) Unguarded() manager.Manager   { return m.unguarded() }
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
	return m.live.set(name, check)
}

func (m *adapter) AddReadyzCheck(name string, check healthz.Checker) error {
	return m.ready.set(name, check)
}

func (m *adapter) AddMetricsServerExtraHandler(path string, handler http.Handler) error {
	return m.op.Metrics.Handle(path, handler)
}
