package ctrlruntime

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/conversion"

	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lifecycle"
)

// conversionPath is where controller-runtime's builder serves the conversions of all kinds.
const conversionPath = "/convert"

// A group has two lifetimes under the adapter.
//
// Its controllers, event handlers and metric series last for one call of its setup
// function, which covers at most one term. A groupManager holds them.
//
// Its informers, indexes, webhooks and checks last until the group becomes idle, which
// is when its condition fails or it is removed. So a replica that has lost the Lease still
// has warm informers, its webhooks have no gap, and a setup that fails does not list
// again at each attempt. The manager holds those under the group's name.

func (m *adapter) Group(name string, while lifecycle.Condition, setup func(manager.Manager) error) error {
	if setup == nil {
		return m.op.Group(name, while, nil) // which explains the mistake
	}
	var hasRun atomic.Bool // since the group was last idle
	return m.op.Group(name, while, func(ctx context.Context, g *lifecycle.Group) error {
		users := m.runnables.caches.users
		users.addGroup(name)
		scope.GroupOf(ctx).SetUpEachTerm(func() {
			hasRun.Store(false)
			m.withdraw(name)
			users.removeGroup(ctx, name)
		})
		view := newGroupManager(ctx, m, g)
		defer func() { // also after a panic
			view.runnables.markStarted()
			if !hasRun.Load() {
				// The informers stay for the next attempt. But a group that has never got
				// through its setup must not answer webhooks, or fail a probe.
				m.withdraw(name)
			}
		}()
		if err := setup(view); err != nil {
			return err
		}
		hasRun.Store(true)
		return nil
	})
}

// withdraw takes back a group's handlers and checks.
func (m *adapter) withdraw(group string) {
	m.hooks.withdraw(group)
	m.pages.withdraw(group)
	m.ready.withdraw(group)
	m.live.withdraw(group)
}

// registerWebhook also starts the webhook server, if this is its first use.
func (m *adapter) registerWebhook(path string, hook http.Handler) error {
	defer m.serveWebhooks()
	if mux := m.webhooks.WebhookMux(); mux != nil && path == conversionPath {
		if _, pattern := mux.Handler(&http.Request{URL: &url.URL{Path: path}}); pattern == path {
			return nil
		}
	}
	m.webhooks.Register(path, hook)
	return nil
}

// A groupManager is the view of the manager that one call of a setup function gets.
type groupManager struct {
	manager.Manager
	adapter   *adapter
	group     scope.Group
	runnables *runnables
	cache     *groupCache
	webhooks  *groupWebhooks
}

// newGroupManager takes the context of the setup function, which ends when the rest
// of the group has stopped.
func newGroupManager(ctx context.Context, m *adapter, g *lifecycle.Group) *groupManager {
	view := &groupManager{Manager: m, adapter: m, group: scope.GroupOf(ctx)}
	caches := newCaches(view.group.Name(), m.runnables.caches)
	view.cache = &groupCache{&cacheView{caches.own.inner, caches}, view}
	view.webhooks = &groupWebhooks{m.webhooks, view, http.NewServeMux()}

	view.runnables = newRunnables(view.group, g, m, caches)
	view.runnables.names.Insert(names.Condition, names.Setup)
	view.runnables.servers.open(ctx) // as children of the setup, they too start first and stop last
	return view
}

func (m *groupManager) Add(runnable manager.Runnable) error { return m.runnables.add(runnable) }

func (m *groupManager) Start(context.Context) error {
	return errors.New("a group cannot be started by its setup function: return from it, and the group starts")
}

func (m *groupManager) Elected() <-chan struct{}             { return m.runnables.watchElected() }
func (m *groupManager) GetFieldIndexer() client.FieldIndexer { return m.cache }
func (m *groupManager) GetWebhookServer() webhook.Server     { return m.webhooks }

// GetCache leaves a cache of the program's own type as it is, as the manager does.
func (m *groupManager) GetCache() cache.Cache {
	if !m.cache.caches.users.seesAll {
		return m.Manager.GetCache()
	}
	return m.cache
}

// GetControllerOptions lets each call of the setup function use the same names.
func (m *groupManager) GetControllerOptions() config.Controller {
	opts := m.Manager.GetControllerOptions()
	opts.SkipNameValidation = new(true)
	return opts
}

func (m *groupManager) GetConverterRegistry() conversion.Registry {
	return keepFirstConverter{m.Manager.GetConverterRegistry()}
}

func (m *groupManager) AddHealthzCheck(name string, check healthz.Checker) error {
	return m.adapter.live.set(m.group.Name(), name, check)
}

func (m *groupManager) AddReadyzCheck(name string, check healthz.Checker) error {
	return m.adapter.ready.set(m.group.Name(), name, check)
}

func (m *groupManager) AddMetricsServerExtraHandler(path string, handler http.Handler) error {
	return m.adapter.pages.set(m.group, path, handler)
}

// keepFirstConverter lets a setup function run again, although a converter can be
// neither removed nor replaced.
type keepFirstConverter struct{ conversion.Registry }

func (r keepFirstConverter) RegisterConverter(kind schema.GroupKind, converter conversion.Converter) error {
	if _, registered := r.GetConverter(kind); registered {
		return nil
	}
	return r.Registry.RegisterConverter(kind, converter)
}

// groupWebhooks is a group's view of the manager's webhook server.
type groupWebhooks struct {
	webhook.Server
	manager *groupManager

	// mux has the paths of this call of the setup function. controller-runtime's builder
	// skips any path that it finds there.
	mux *http.ServeMux
}

func (w *groupWebhooks) WebhookMux() *http.ServeMux { return w.mux }

// Register panics if the path is taken, as the stock server does.
func (w *groupWebhooks) Register(path string, hook http.Handler) {
	w.mux.Handle(path, hook)
	hooks := w.manager.adapter.hooks
	if path == conversionPath {
		// This handler belongs to no one group, so it is added once and stays.
		hooks.mu.Lock()
		defer hooks.mu.Unlock()
		_ = hooks.register(path, hook) // which panics instead
	} else if err := hooks.set(w.manager.group, path, hook); err != nil {
		panic(err)
	}
}
