package metricsserver

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"

	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/stepdown/stepdown/lifecycle"
)

// A network is made of pipes, since a socket would stop a bubble's clock.
type network struct{ ports sync.Map }

type port struct {
	address net.Addr
	conns   chan net.Conn
	closed  chan struct{}
	close   func()
}

func (p *port) Addr() net.Addr { return p.address }

func (p *port) Close() error { p.close(); return nil }

func (p *port) Accept() (net.Conn, error) {
	select {
	case conn := <-p.conns:
		return conn, nil
	case <-p.closed:
		return nil, net.ErrClosed
	}
}

func (n *network) bind(_, address string) (net.Listener, error) {
	number, _ := portOf(address)
	p := &port{address: &net.TCPAddr{Port: int(number)}, conns: make(chan net.Conn), closed: make(chan struct{})}
	p.close = sync.OnceFunc(func() { close(p.closed) })
	n.ports.Store(number, p)
	return p, nil
}

func (n *network) dial(_ context.Context, _, address string) (net.Conn, error) {
	number, _ := portOf(address)
	if p, ok := n.ports.Load(number); ok {
		client, server := net.Pipe()
		select {
		case p.(*port).conns <- server:
			return client, nil
		case <-p.(*port).closed:
		}
	}
	return nil, syscall.ECONNREFUSED
}

const (
	metricsURL = "http://localhost:8080"
	secureURL  = "https://localhost:8080"
	probesURL  = "http://localhost:8081"
)

// A process is a real Runner and its Server, on a network of pipes.
type process struct {
	*Server
	network
	t      *testing.T
	runner *lifecycle.Runner
	log    ktesting.Buffer
	wait   func() error
}

func newProcess(t *testing.T, opts Options) *process {
	t.Helper()
	return newProcessOn(t, lifecycle.New(lifecycle.Options{}), opts)
}

func newProcessOn(t *testing.T, runner *lifecycle.Runner, opts Options) *process {
	t.Helper()
	p := &process{t: t, runner: runner}
	var err error
	if p.Server, err = New(p.runner, opts); err != nil {
		t.Fatal(err)
	}
	p.Server.bind = p.network.bind
	p.runner.Serve("metrics", p.Run)
	return p
}

func (p *process) start() *process {
	logger := ktesting.NewLogger(p.t, ktesting.NewConfig(ktesting.BufferLogs(true)))
	p.log = logger.GetSink().(ktesting.Underlier).GetBuffer()
	result := make(chan error, 1)
	go func() { result <- p.runner.Run(klog.NewContext(context.Background(), logger)) }()
	p.wait = sync.OnceValue(func() error { return <-result })
	p.t.Cleanup(func() {
		p.stop()
		_ = p.wait()
	})
	synctest.Wait()
	return p
}

func (p *process) stop() {
	p.runner.Stop("test")
	synctest.Wait()
}

// get returns the code 0 and the error if there is no answer.
func (p *process) get(url string, config *tls.Config) (code int, body string) {
	client := http.Client{Transport: &http.Transport{DialContext: p.dial, TLSClientConfig: config, DisableKeepAlives: true}}
	req, _ := http.NewRequest(http.MethodGet, url, nil)
	req.Header.Set("Test-Password", password)
	resp, err := client.Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	if err != nil {
		return 0, err.Error()
	}
	return resp.StatusCode, string(data)
}

func (p *process) expect(url string, code int, parts ...string) {
	p.t.Helper()
	got, body := p.get(url, nil)
	if got != code {
		p.t.Errorf("%s: got %d %.200q, want %d", url, got, body, code)
	}
	for _, part := range parts {
		if !strings.Contains(body, part) {
			p.t.Errorf("%s: %q is not in:\n%s", url, part, body)
		}
	}
}

// send opens a connection to the metrics address, writes text and reads nothing.
func (p *process) send(text string) net.Conn {
	p.t.Helper()
	conn, err := p.dial(p.t.Context(), "tcp", defaultMetricsAddress)
	if err == nil {
		_, err = io.WriteString(conn, text)
	}
	must(p.t, err)
	synctest.Wait()
	return conn
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// inBubble is t.Run under synctest.
func inBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// password is sent with every request, and askPassword is a Filter that needs it.
const password = "sesame"

func askPassword(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Test-Password") != password {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}
