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
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// There is no write timeout, because a profile takes as long as it is asked to.
const (
	readHeaderTimeout = 10 * time.Second
	readTimeout       = 30 * time.Second
	idleTimeout       = 90 * time.Second
)

// HTTP adapts any server, such as a webhook's, to [lifecycle.Runner.Serve]. It
// listens on server.Addr, with TLS if server.TLSConfig is set, and stops as
// [Server.Run] does. Hijacked connections are not waited for.
//
// Where server has no ErrorLog or BaseContext, they are set to the contextual
// logger and the finishing context. Where nothing limits them, headers get ten
// seconds and idle connections ninety.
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

// An endpoint is a server with its port bound.
type endpoint struct {
	server    *http.Server
	listener  net.Listener
	finishing context.Context
}

type binder func(network, address string) (net.Listener, error)

func listen(ctx context.Context, server *http.Server, bind binder) (*endpoint, error) {
	// Not under ctx, since a stop during start-up would then be a failure.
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
	logger.Info("Listening", "address", listener.Addr().String(), "tls", server.TLSConfig != nil)
	return &endpoint{server, listener, finishing}, nil
}

// serve returns once stop has ended and the requests are finished or cut off.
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

// errorLog takes net/http's lines. They quote clients, so each is a value and
// never the message.
type errorLog struct{ logger klog.Logger }

func (l errorLog) Write(line []byte) (int, error) {
	text := strings.TrimSpace(string(line))
	if strings.HasPrefix(text, "http: TLS handshake error") {
		// Any port check causes one, and so does a client that a shutdown cuts off.
		l.logger.Info("TLS handshake failed", "err", text)
	} else {
		l.logger.Error(errors.New(text), "HTTP server error")
	}
	return len(line), nil
}
