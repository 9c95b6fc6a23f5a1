// Package proxy stands between one client and the API server, on loopback. It
// records every request and can make any of them go wrong.
//
// It speaks TLS and HTTP/2, as the server does. It does not carry upgraded
// connections such as exec.
package proxy

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"sync/atomic"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/drill/loopback"
)

// A Proxy serves one client. Its methods are safe for concurrent use.
type Proxy struct {
	name        string
	address     string
	caData      []byte
	upstream    *rest.Config
	upstreamTLS *tls.Config
	// token is what the client must present if the proxy signs in for it.
	token    string
	recorder *Recorder
	rules    rules
	alias    atomic.Pointer[alias]
	server   *http.Server

	// life ends when the proxy is closed.
	life    context.Context
	end     context.CancelFunc
	running sync.WaitGroup
	// writing is read-locked by each write that is with the server.
	writing sync.RWMutex

	mu       sync.Mutex
	listener net.Listener
	accepted int
	conns    map[net.Conn]*connection
}

// Start starts a proxy to the server that upstream names. It records requests
// in rec with name as their Client, and passes the client's own token on.
func Start(name string, upstream *rest.Config, rec *Recorder) (*Proxy, error) {
	return newProxy(name, upstream, rec, "")
}

// StartSignedIn is like Start, but the proxy signs in to the server with the
// credentials of upstream, of whatever kind they are. The client never sees them.
// It gets a token that is good for this proxy alone.
func StartSignedIn(name string, upstream *rest.Config, rec *Recorder) (*Proxy, error) {
	return newProxy(name, upstream, rec, rand.Text())
}

func newProxy(name string, upstream *rest.Config, rec *Recorder, token string) (*Proxy, error) {
	certificate, key, err := loopback.Certificate()
	if err != nil {
		return nil, err
	}
	keyPair, err := tls.X509KeyPair(certificate, key)
	if err != nil {
		return nil, err
	}
	upstreamTLS, err := rest.TLSConfigFor(upstream)
	if err != nil {
		return nil, err
	}
	listener, err := loopback.Listen()
	if err != nil {
		return nil, err
	}
	p := &Proxy{
		name:        name,
		address:     listener.Addr().String(),
		caData:      certificate,
		upstream:    rest.CopyConfig(upstream),
		upstreamTLS: upstreamTLS,
		token:       token,
		recorder:    rec,
		conns:       map[net.Conn]*connection{},
	}
	p.life, p.end = context.WithCancel(context.Background())
	p.server = &http.Server{
		Handler:     http.HandlerFunc(p.handle),
		TLSConfig:   &tls.Config{Certificates: []tls.Certificate{keyPair}, CurvePreferences: []tls.CurveID{tls.X25519}},
		ConnContext: p.accept,
		ConnState:   p.track,
		ErrorLog:    log.New(io.Discard, "", 0),
	}
	p.serve(listener)
	return p, nil
}

// Config returns the upstream configuration, redirected through the proxy.
func (p *Proxy) Config() *rest.Config {
	cfg := rest.CopyConfig(p.upstream)
	if p.token != "" {
		cfg = &rest.Config{BearerToken: p.token}
	}
	cfg.Host, cfg.CAData = "https://"+p.address, p.caData
	return cfg
}

// Inject applies a fault to the matching requests until lift or Heal is called.
// If several faults match a request, the one injected first applies.
func (p *Proxy) Inject(f Fault, matches ...Match) (lift func()) { return p.rules.add(f, matches) }

// Cut closes the client's connections. It may open new ones.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for conn := range p.conns {
		_ = conn.(*tls.Conn).NetConn().Close()
	}
}

// Refuse cuts the client's connections and closes the port until Heal is
// called, so that the client sees what it would of a server that is down.
func (p *Proxy) Refuse() {
	p.mu.Lock()
	if p.listener != nil {
		_ = p.listener.Close()
		p.listener = nil
	}
	p.mu.Unlock()
	p.Cut()
}

// Heal lifts every fault and ends a refusal.
func (p *Proxy) Heal() error {
	p.rules.lift(func(*rule) bool { return true })
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.listener != nil || p.life.Err() != nil {
		return nil
	}
	listener, err := net.Listen("tcp", p.address)
	if err == nil {
		p.serve(listener)
	}
	return err
}

// Close stops the proxy. Requests that a fault still holds are dropped.
func (p *Proxy) Close() error {
	p.mu.Lock()
	p.end()
	p.mu.Unlock()
	err := p.server.Close()
	p.running.Wait()
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}

func (p *Proxy) serve(listener net.Listener) {
	p.listener = listener
	p.running.Go(func() {
		defer listener.Close()
		_ = p.server.ServeTLS(listener, "", "")
	})
}

// admit counts a handler as running, unless the proxy is closed.
func (p *Proxy) admit() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.life.Err() != nil {
		return false
	}
	p.running.Add(1)
	return true
}
