package ctrlruntime

import (
	"cmp"
	"context"
	"fmt"
	"net/http"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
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

// A clientFactory remembers how the manager's client was made, so that it can make
// a second one that differs only in its way to the server.
type clientFactory struct {
	newClient  client.NewClientFunc
	httpClient *http.Client // the program's own, or nil
	options    client.Options
}

func newClientFactory(opts manager.Options) *clientFactory {
	f := &clientFactory{newClient: opts.NewClient, httpClient: opts.Client.HTTPClient}
	if f.newClient == nil {
		f.newClient = client.New
	}
	return f
}

// newPrimary is the manager's NewClient option.
func (f *clientFactory) newPrimary(cfg *rest.Config, opts client.Options) (client.Client, error) {
	f.options = opts
	return f.newClient(cfg, opts)
}

// unguarded is the manager with other clients.
type unguarded struct {
	manager.Manager
	config     *rest.Config
	httpClient *http.Client
	client     client.Client
}

func (u *unguarded) GetConfig() *rest.Config     { return u.config }
func (u *unguarded) GetHTTPClient() *http.Client { return u.httpClient }
func (u *unguarded) GetClient() client.Client    { return u.client }

func (m *adapter) newUnguarded(cfg *rest.Config, clients *clientFactory) manager.Manager {
	u := &unguarded{Manager: m, config: cfg}
	cfg = rest.CopyConfig(cfg)
	cfg.UserAgent = cmp.Or(cfg.UserAgent, rest.DefaultKubernetesUserAgent())

	var err error
	if u.httpClient, err = rest.HTTPClientFor(cfg); err == nil {
		opts := clients.options
		opts.HTTPClient = cmp.Or(clients.httpClient, u.httpClient)
		u.client, err = clients.newClient(cfg, opts)
	}
	if err != nil {
		// The same steps worked for the manager's own client, so this is too rare to
		// burden every caller with. It fails the run instead.
		_ = m.runnables.servers.start("unguarded", lifecycle.Task(func(context.Context) error { return fmt.Errorf("making the client: %w", err) }))
		return m
	}
	return u
}
