package ctrlruntime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/recorder"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/internal/bypass"
	"github.com/stepdown/stepdown/internal/events"
	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lifecycle"
)

// controller-runtime's init replaces the hooks that package stepdown has set, if it runs later.
func init() { bypass.Install() }

// A Manager is a [manager.Manager] whose runnables a [stepdown.Operator] runs.
type Manager interface {
	manager.Manager

	// Main is like Start, but it handles signals, and exits the process with the right
	// code instead of returning. A program that calls it must not call
	// ctrl.SetupSignalHandler, whose own exit would come first.
	Main(ctx context.Context)

	// Operator returns the stepdown.Operator that runs the manager. Use it to add loops,
	// leader init and collectors that are not runnables.
	Operator() *stepdown.Operator

	// Unguarded returns a view of the manager whose client, HTTP client and config
	// can write on any replica at any time. Pass it to a library that has to write
	// on standbys, such as a certificate rotator. Nothing keeps such writes apart
	// from the leader's. Everything else is shared with the manager.
	Unguarded() manager.Manager

	// Group adds controllers and other runnables that run while a condition holds, or
	// until Operator().StopGroup if while is nil. It follows the rules of
	// [lifecycle.Runner.Group].
	//
	// setup gets a view of the manager, and can be an existing SetupWithManager. It is
	// called each time the group starts and again after each term, so it must make new
	// controllers each time. That is what lets them rejoin the election.
	//
	// The view shares the manager's cache and clients. When the group stops, so do the
	// informers that nothing else has used. Its webhooks then answer 503.
	Group(name string, while lifecycle.Condition, setup func(manager.Manager) error) error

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
	release     *releasePolicy
	base        manager.BaseContextFunc
	unguarded   func() manager.Manager
	ready, live *checks
	leading     prometheus.Gauge
	started     atomic.Bool

	webhooks      webhook.Server
	serveWebhooks func()

	// rejoins is true if the process can have more than one term.
	rejoins bool

	// These have the handlers of the groups, on the webhook server and the metrics server.
	hooks, pages *routes
}

// stock is a stock manager that makes the clients and the cache, and is never
// started. The extra level of embedding lets Provider's methods take precedence.
type stock struct{ manager.Manager }

// setDefaultLogger does nothing if the program has set a logger. Two calls of SetLogger
// at once would race.
var setDefaultLogger = sync.OnceFunc(func() { log.SetLogger(klog.Background()) })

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
	setDefaultLogger()
	if err := cmp.Or(checkUpstream(log.Log), tryProbeAddress(opts)); err != nil {
		return nil, err
	}
	if err := translateFilter(opts.Metrics, &own); err != nil {
		return nil, fmt.Errorf("making the metrics filter: %w", err)
	}
	own.NoClientMetrics = true // controller-runtime has installed its own
	op, err := stepdown.New(own)
	if err != nil {
		return nil, err
	}

	original, caches := opts, newCaches(theManager, nil)
	opts.NewCache = caches.newPrimary(opts.NewCache)
	if err := wrapHTTPClients(&opts, op); err != nil {
		return nil, err
	}
	inner, err := manager.New(op.Config, withoutElectionOrServers(opts))
	if err != nil {
		return nil, err // as it is, like ctrl.NewManager
	}
	sender, err := events.New(op.UnguardedConfig, inner.GetLogger().WithName("events"), opts.EventBroadcaster) //nolint:staticcheck // deprecated, and still honoured by the manager
	if err != nil {
		return nil, err
	}
	op.Serve(nameEvents, sender.Run)

	m := &adapter{
		stock: stock{inner}, Provider: newRecorders(inner.GetEventRecorder, sender, inner.GetScheme()),
		op: op, base: opts.BaseContext, webhooks: opts.WebhookServer,
		ready: newChecks(op.Metrics.AddReadyCheck), live: newChecks(op.Metrics.AddLiveCheck),
	}
	elects := *own.LeaderElect || own.Lifecycle.Elector != nil
	m.leading = leaderGauge(own.Name, *own.LeaderElect)
	server, _, err := rest.DefaultServerUrlFor(op.Config)
	if err != nil {
		return nil, err
	}
	m.release = &releasePolicy{
		grace: min(reconcileGrace, own.Lifecycle.ShutdownTimeout/2), cancelSuffices: opts.LeaderElectionReleaseOnCancel || !elects, apiServer: server.Host,
	}
	m.runnables = newRunnables(scope.GroupOf(context.Background()), op, m, caches)
	op.Serve(nameServers, asServer(nil, m.runnables.servers.run))
	m.unguarded = sync.OnceValue(func() manager.Manager { return m.newUnguarded(original) })
	if m.webhooks == nil {
		m.webhooks = webhook.NewServer(webhook.Options{})
	}
	m.serveWebhooks = sync.OnceFunc(func() { _ = m.runnables.add(m.webhooks) }) // which fails only during the shutdown
	m.rejoins = own.Lifecycle.Rejoin && elects
	m.hooks, m.pages = newRoutes(m.registerWebhook), newRoutes(op.Metrics.Handle)
	return m, serveExtras(op, opts)
}

func (m *adapter) private()                     {}
func (m *adapter) Operator() *stepdown.Operator { return m.op }
func (m *adapter) Unguarded() manager.Manager   { return m.unguarded() }
func (m *adapter) Elected() <-chan struct{}     { return m.runnables.watchElected() }

func (m *adapter) Start(ctx context.Context) error {
	if m.started.Swap(true) {
		return errors.New("manager already started")
	}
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
	if m.rejoins && runnable != nil && placeOf(runnable) == onTheLeader {
		return fmt.Errorf("%w: rejoin is on, but %s needs the Lease and can start only once: "+
			"add it in a setup function that you pass to the manager's Group, or turn rejoin off", lifecycle.ErrUsage, nameOf(runnable))
	}
	return m.runnables.add(runnable)
}

// GetWebhookServer has the server run only once it is asked for, as the stock
// manager does.
func (m *adapter) GetWebhookServer() webhook.Server {
	m.serveWebhooks()
	return m.webhooks
}

func (m *adapter) AddHealthzCheck(name string, check healthz.Checker) error {
	return m.live.set(theManager, name, check)
}

func (m *adapter) AddReadyzCheck(name string, check healthz.Checker) error {
	return m.ready.set(theManager, name, check)
}

func (m *adapter) AddMetricsServerExtraHandler(path string, handler http.Handler) error {
	return m.op.Metrics.Handle(path, handler)
}
