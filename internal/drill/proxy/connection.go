package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync"
)

// A connection is one connection of the client. It has a connection to the server
// of its own, so that a balancer behind the proxy sees the client reconnect.
type connection struct {
	id       int
	upstream *http.Transport

	mu sync.Mutex
	// users counts the client's socket, and the requests in progress. A write can
	// outlive the socket that it came on.
	users  int
	dialed []net.Conn
}

type connectionKey struct{}

func newConnection(id int, upstreamTLS *tls.Config) *connection {
	c := &connection{id: id, users: 1}
	c.upstream = &http.Transport{
		DialContext: c.dial, TLSClientConfig: upstreamTLS.Clone(), ForceAttemptHTTP2: true, DisableCompression: true,
	}
	return c
}

func (c *connection) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.users == 0 {
		return nil, errors.Join(net.ErrClosed, conn.Close())
	}
	c.dialed = append(c.dialed, conn)
	return conn, nil
}

func (c *connection) retain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.users++
}

// release closes the connection to the server once nothing uses it.
func (c *connection) release() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.users--; c.users == 0 {
		for _, conn := range c.dialed {
			_ = conn.Close()
		}
		c.dialed = nil
	}
}

// accept registers a new socket of the client.
func (p *Proxy) accept(ctx context.Context, socket net.Conn) context.Context {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.accepted++
	conn := newConnection(p.accepted, p.upstreamTLS)
	conn.upstream.Proxy = p.upstream.Proxy
	p.conns[socket] = conn
	if p.listener == nil { // It was accepted just before a refusal began.
		_ = socket.(*tls.Conn).NetConn().Close()
	}
	return context.WithValue(ctx, connectionKey{}, conn)
}

// track forgets a socket once it is closed.
func (p *Proxy) track(socket net.Conn, state http.ConnState) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if conn, ok := p.conns[socket]; ok && state == http.StateClosed {
		delete(p.conns, socket)
		conn.release()
	}
}

// OpenConnections matches the requests on the connections that the client has
// now. With it, a fault is one that the client can escape by reconnecting.
func (p *Proxy) OpenConnections() Match {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := p.accepted
	return func(r Request) bool { return r.Connection <= last }
}
