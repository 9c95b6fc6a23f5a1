package metricsserver

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"

	"github.com/oklog/run"
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
)

// A Server serves metrics, probes and debug pages. Checks, handlers and
// collectors may be added at any time, from any goroutine.
type Server struct {
	opts        Options
	registry    *prometheus.Registry
	pages       *http.ServeMux
	ready, live *checks
	metrics     *metricsHandler
	handovers   *handovers
	bind        listenFunc
}

// New validates opts and returns a Server that does not listen yet. Pass
// [Server.Run] to [lifecycle.Runner.Serve].
func New(runner *lifecycle.Runner, opts Options) (*Server, error) {
	if runner == nil {
		return nil, fmt.Errorf("%w: the metrics server has no runner to report on: pass one from lifecycle.New", lifecycle.ErrUsage)
	}
	if opts.Elector == nil {
		return newServer(runner.Status, nil, opts)
	}
	return newServer(runner.Status, opts.Elector, opts)
}

type elector interface {
	prometheus.Collector
	Status() lease.Status
}

func newServer(status func() lifecycle.Status, elector elector, opts Options) (*Server, error) {
	opts = opts.withDefaults()
	if err := opts.validate(); err != nil {
		return nil, err
	}
	s := &Server{
		opts:      opts,
		registry:  newRegistry(status, opts.Version),
		pages:     http.NewServeMux(),
		handovers: newHandovers(),
		bind: func(network, address string) (net.Listener, error) {
			return opts.ListenConfig.Listen(context.Background(), network, address)
		},
		ready: newChecks("lifecycle", func(*http.Request) error { return status().Unready }),
		live:  newChecks("lifecycle", func(*http.Request) error { return status().Wedged }),
	}
	s.registry.MustRegister(s.handovers)
	s.metrics = newMetricsHandler(mergedGatherer{s.registry, opts.Gatherer}, opts.HandlerOpts)
	s.pages.Handle("/metrics", s.metrics)
	s.pages.Handle("/debug/lifecycle", lifecyclePage{status, s.handovers.recent, elector})
	if opts.Pprof {
		routeProfiles(s.pages)
	}
	if opts.sharesListener() {
		s.routeProbes(s.pages) // makes Handle reject a pattern that the probes would shadow
	}
	if elector != nil {
		wedged := func(*http.Request) error { return elector.Status().Wedged }
		if err := errors.Join(s.Register(elector), s.AddLiveCheck("elector", wedged)); err != nil {
			return nil, err
		}
	}
	return s, nil
}

// AddReadyCheck adds a check to /readyz. The check must not depend on leadership,
// because that would deadlock a rolling update. Its error goes to the log, and not
// into the answer.
func (s *Server) AddReadyCheck(name string, check func(*http.Request) error) error {
	return s.ready.add(name, check)
}

// AddLiveCheck adds a check to /livez and /healthz. Its error goes to the log, and not
// into the answer.
func (s *Server) AddLiveCheck(name string, check func(*http.Request) error) error {
	return s.live.add(name, check)
}

// Handle adds a handler to the metrics address, behind the same authentication as
// /metrics. pattern has the syntax of [http.ServeMux]. Handle returns an error,
// instead of panicking, if the pattern is malformed or already in use.
func (s *Server) Handle(pattern string, handler http.Handler) (err error) {
	defer func() {
		if problem := recover(); problem != nil {
			err = fmt.Errorf("cannot handle %q: %v: pass a handler and a valid pattern that is not in use", pattern, problem)
		}
	}()
	s.pages.Handle(pattern, handler)
	return nil
}

// Register adds a collector to /metrics.
func (s *Server) Register(collector prometheus.Collector) error {
	if collector == nil {
		return errors.New("cannot register a nil collector: pass one that is not nil")
	}
	if err := s.registry.Register(collector); err != nil {
		return fmt.Errorf("cannot register a collector: %w", err)
	}
	return nil
}

// Run listens on both addresses, calls report with nil, and serves until ctx
// ends. It then waits for the final scrape, if one is configured, and for the
// requests in progress. Requests that are still running when [lifecycle.Finishing]
// ends are disconnected. Run does not treat that as an error.
func (s *Server) Run(ctx context.Context, report func(error)) error {
	s.handovers.follow(scope.From(ctx).Terms())

	// run.Group returns only the first actor's result, which is nil in a shutdown.
	// Keep each endpoint's error in errs instead.
	var (
		group run.Group
		errs  [2]error
	)
	serving, stopServing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopServing()
	add := func(actor func()) {
		group.Add(func() error { actor(); return nil }, func(error) { stopServing() })
	}

	var tlsConfig *tls.Config
	if s.opts.Secure && s.opts.MetricsAddress != addressOff {
		credentials, err := loadCredentials(s.opts)
		if err != nil {
			return err
		}
		tlsConfig = credentials.config
		add(func() { credentials.reloadUntilDone(serving) })
	}

	for i, named := range s.httpServers(tlsConfig) {
		endpoint, err := listen(klog.NewContext(ctx, klog.FromContext(ctx).WithValues("server", named.name)), named.server, s.bind)
		if err != nil {
			return fmt.Errorf("%s address: %w", named.name, err)
		}
		defer endpoint.listener.Close() // in case the next address cannot be bound
		add(func() { errs[i] = endpoint.serve(serving) })
	}

	add(func() {
		select {
		case <-serving.Done():
		case <-ctx.Done():
			if s.opts.FinalScrape > 0 && s.opts.MetricsAddress != addressOff {
				s.metrics.waitForScrape(lifecycle.Finishing(ctx), s.opts.FinalScrape)
			}
		}
	})

	report(nil)
	_ = group.Run()
	return errors.Join(errs[:]...)
}

type namedServer struct {
	name   string
	server *http.Server
}

func (s *Server) httpServers(tlsConfig *tls.Config) []namedServer {
	probes := http.NewServeMux()
	s.routeProbes(probes)

	var servers []namedServer
	if s.opts.MetricsAddress != addressOff {
		metrics := newHTTPServer(s.opts.MetricsAddress, s.protectedPages())
		metrics.TLSConfig = tlsConfig
		servers = append(servers, namedServer{"metrics", metrics})
		if s.opts.sharesListener() {
			probes.Handle("/", metrics.Handler)
			metrics.Handler = probes
			return servers
		}
	}
	if s.opts.ProbeAddress != addressOff {
		servers = append(servers, namedServer{"probes", newHTTPServer(s.opts.ProbeAddress, probes)})
	}
	return servers
}

func (s *Server) routeProbes(mux *http.ServeMux) {
	probes := map[string]*checks{"/readyz": s.ready, "/livez": s.live, "/healthz": s.live}
	probes[s.opts.ReadyPath], probes[s.opts.LivePath] = s.ready, s.live
	delete(probes, "")
	for path, probe := range probes {
		probe.route(mux, path[1:])
	}
}
