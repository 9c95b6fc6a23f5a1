package metricsserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// There is no write timeout, because a client chooses how long a profile takes.
const (
	readHeaderTimeout = 10 * time.Second
	readTimeout       = 30 * time.Second
	idleTimeout       = 90 * time.Second
)

// HTTP adapts an HTTP server, such as a webhook server, to
// [lifecycle.Runner.Serve]. It listens on server.Addr, and uses TLS if
// server.TLSConfig is set. When it is stopped, it waits for the requests in
// progress until [lifecycle.Finishing] ends. It does not wait for hijacked
// connections.
//
// HTTP fills in some fields of server if they are not set. ErrorLog writes to the
// context's logger, and BaseContext returns the finishing context. Unless
// ReadTimeout is set, ReadHeaderTimeout defaults to 10 seconds and IdleTimeout to
// 90.
func HTTP(server *http.Server) func(ctx context.Context, report func(error)) error {
	return func(ctx context.Context, report func(error)) error {
		if server == nil || server.Addr == "" {
			return fmt.Errorf("%w: there is no address to listen on: pass a server with Addr set", lifecycle.ErrUsage)
		}
		if server.TLSConfig != nil && !hasCertificate(server.TLSConfig) {
			return fmt.Errorf("%w: the server's TLSConfig has no certificate: set Certificates or GetCertificate", lifecycle.ErrUsage)
		}
		endpoint, err := listen(ctx, server, net.Listen)
		if err != nil {
			return err
		}
		report(nil)
		return endpoint.serve(ctx)
	}
}

func newHTTPServer(address string, handler http.Handler) *http.Server {
	return &http.Server{Addr: address, Handler: handler, ReadHeaderTimeout: readHeaderTimeout, ReadTimeout: readTimeout, IdleTimeout: idleTimeout}
}

// An endpoint is an HTTP server together with its open listener.
type endpoint struct {
	server    *http.Server
	listener  net.Listener
	finishing context.Context
}

type listenFunc func(network, address string) (net.Listener, error)

func listen(ctx context.Context, server *http.Server, bind listenFunc) (*endpoint, error) {
	// Listen without ctx. Otherwise a stop during start-up would cancel the call
	// and be reported as a failure.
	listener, err := bind("tcp", server.Addr)
	if err != nil {
		return nil, fmt.Errorf("%w: free it, or choose another address", err)
	}
	logger, finishing := klog.FromContext(ctx), lifecycle.Finishing(ctx)
	if server.ErrorLog == nil {
		server.ErrorLog = log.New(errorLog{logger}, "", 0)
	}
	if server.BaseContext == nil {
		server.BaseContext = func(net.Listener) context.Context { return finishing }
	}
	if server.ReadTimeout == 0 { // otherwise net/http uses that for both
		server.ReadHeaderTimeout = cmp.Or(server.ReadHeaderTimeout, readHeaderTimeout)
		server.IdleTimeout = cmp.Or(server.IdleTimeout, idleTimeout)
	}
	closeUnusedAtShutdown(server)
	logger.Info("Listening", "address", listener.Addr().String(), "tls", server.TLSConfig != nil)
	return &endpoint{server: server, listener: listener, finishing: finishing}, nil
}

// serve accepts requests until stop ends. It then waits for the requests in
// progress, and closes their connections if the finishing context ends first.
func (e *endpoint) serve(stop context.Context) error {
	defer e.listener.Close() // ServeTLS leaves it open if it rejects the settings
	accepting := make(chan error, 1)
	go func() {
		if e.server.TLSConfig != nil {
			accepting <- e.server.ServeTLS(e.listener, "", "")
		} else {
			accepting <- e.server.Serve(e.listener)
		}
	}()

	var err error
	select {
	case err = <-accepting:
		_ = e.server.Close()
	case <-stop.Done():
		if e.server.Shutdown(e.finishing) != nil {
			klog.FromContext(e.finishing).Info("Warning: cutting off requests that did not finish in time")
			_ = e.server.Close()
		}
		if err = <-accepting; errors.Is(err, http.ErrServerClosed) {
			return nil
		}
	}
	return fmt.Errorf("serving on %v: %w", e.listener.Addr(), err)
}

// closeUnusedAtShutdown keeps a connection that has sent no request, or only a part of
// one, from holding up the shutdown. net/http would wait five seconds for it.
func closeUnusedAtShutdown(server *http.Server) {
	stopping, stop := context.WithCancel(context.Background())
	server.RegisterOnShutdown(stop)

	var unused sync.Map // from a connection to the function that spares it
	theirs := server.ConnState
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		if state == http.StateNew {
			unused.Store(conn, context.AfterFunc(stopping, func() { _ = conn.Close() }))
		} else if spare, ok := unused.LoadAndDelete(conn); ok {
			spare.(func() bool)()
		}
		if theirs != nil {
			theirs(conn, state)
		}
	}
}

// errorLog forwards net/http's log lines to a structured logger. The lines can
// contain text sent by a client, so they are logged as values and never as the
// message.
type errorLog struct{ logger klog.Logger }

func (l errorLog) Write(line []byte) (int, error) {
	text := strings.TrimSpace(string(line))
	if strings.HasPrefix(text, "http: TLS handshake error") {
		// This is routine: a TCP port check causes it, and so does a client that is
		// disconnected by a shutdown.
		l.logger.Info("TLS handshake failed", "err", text)
	} else {
		l.logger.Error(errors.New(text), "HTTP server error")
	}
	return len(line), nil
}
