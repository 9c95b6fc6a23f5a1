package ctrlruntime

import (
	"cmp"
	"context"
	"fmt"
	"net/http"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/cluster"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
)

// wrapClient returns a copy of a finished HTTP client for the server of cfg, inside what
// wrap adds to a config: the guard or the tap. It returns nil for nil.
func wrapClient(cfg *rest.Config, httpClient *http.Client, wrap func(*rest.Config) *rest.Config) (*http.Client, error) {
	if httpClient == nil {
		return nil, nil
	}
	server, _, err := rest.DefaultServerUrlFor(cfg)
	if err != nil {
		return nil, err
	}
	wrapped := *httpClient
	wrapped.Transport, err = rest.TransportFor(wrap(&rest.Config{Host: server.String(), UserAgent: cfg.UserAgent, Transport: cmp.Or(httpClient.Transport, http.DefaultTransport)}))
	return &wrapped, err
}

// wrapHTTPClients replaces the HTTP clients that the program has supplied with
// copies that go through the guard and the tap, like those made from op.Config.
func wrapHTTPClients(opts *manager.Options, op *stepdown.Operator) error {
	var guardErr, tapErr error
	opts.Client.HTTPClient, guardErr = wrapClient(op.Config, opts.Client.HTTPClient, op.Guard)
	opts.Cache.HTTPClient, tapErr = wrapClient(op.Config, opts.Cache.HTTPClient, informers.Tap)
	if err := cmp.Or(guardErr, tapErr); err != nil {
		return fmt.Errorf("wrapping the manager's HTTP client: %w", err)
	}
	return nil
}

// unguarded is the manager with the clients of another cluster object.
type unguarded struct {
	manager.Manager
	clients cluster.Cluster
}

func (u unguarded) GetConfig() *rest.Config     { return u.clients.GetConfig() }
func (u unguarded) GetHTTPClient() *http.Client { return u.clients.GetHTTPClient() }
func (u unguarded) GetClient() client.Client    { return u.clients.GetClient() }

// newUnguarded makes clients as the stock manager does, from the program's options, but on
// the unguarded config. They share the manager's mapper and cache.
func (m *adapter) newUnguarded(opts manager.Options) manager.Manager {
	clients, err := cluster.New(m.op.UnguardedConfig, func(o *cluster.Options) {
		o.Scheme, o.Client, o.NewClient = m.GetScheme(), opts.Client, opts.NewClient
		o.MapperProvider = func(*rest.Config, *http.Client) (meta.RESTMapper, error) { return m.GetRESTMapper(), nil }
		o.NewCache = func(*rest.Config, cache.Options) (cache.Cache, error) { return m.GetCache(), nil }
	})
	if err != nil {
		// The same steps worked for the manager's own client, so this is too rare to
		// burden every caller with. It fails the run instead.
		_ = m.runnables.servers.start("unguarded", lifecycle.Task(func(context.Context) error { return fmt.Errorf("making the client: %w", err) }))
		return m
	}
	return unguarded{m, clients}
}
