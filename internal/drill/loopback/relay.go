package loopback

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
)

// A Relay forwards TCP connections, as a balancer or a Service does. Each new
// connection goes to the target of the moment, and stays there.
type Relay struct {
	listener net.Listener
	target   atomic.Pointer[string]
	// frozen is read-locked to pass bytes on, and write-locked by Freeze.
	frozen sync.RWMutex

	life    context.Context
	end     context.CancelFunc
	running sync.WaitGroup
}

// NewRelay starts a relay to target. Call Close afterwards.
func NewRelay(target string) (*Relay, error) {
	listener, err := Listen()
	if err != nil {
		return nil, err
	}
	r := &Relay{listener: listener}
	r.life, r.end = context.WithCancel(context.Background())
	r.Route(target)
	r.running.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			target := *r.target.Load()
			r.running.Go(func() { r.forward(client, target) })
		}
	})
	return r, nil
}

// Address returns the host and port on which the relay listens.
func (r *Relay) Address() string { return r.listener.Addr().String() }

// Route sends new connections to target. If it is empty, they are closed.
func (r *Relay) Route(target string) { r.target.Store(&target) }

// Freeze holds back all bytes until thaw or Close is called. Connections stay open.
func (r *Relay) Freeze() (thaw func()) {
	r.frozen.Lock()
	thaw = sync.OnceFunc(r.frozen.Unlock)
	context.AfterFunc(r.life, thaw)
	return thaw
}

// Close closes the port and every connection.
func (r *Relay) Close() {
	r.end()
	_ = r.listener.Close()
	r.running.Wait()
}

func (r *Relay) forward(client net.Conn, target string) {
	defer client.Close()
	server, err := new(net.Dialer).DialContext(r.life, "tcp", target)
	if err != nil {
		return
	}
	hangUp := func() { _, _ = client.Close(), server.Close() }
	defer context.AfterFunc(r.life, hangUp)()
	pump := func(to, from net.Conn) {
		defer hangUp()
		_, _ = io.Copy(freezable{to, r}, from)
	}
	r.running.Go(func() { pump(server, client) })
	pump(client, server)
}

type freezable struct {
	to    io.Writer
	relay *Relay
}

func (f freezable) Write(p []byte) (int, error) {
	f.relay.frozen.RLock()
	defer f.relay.frozen.RUnlock()
	return f.to.Write(p)
}
