package lease

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"time"

	"k8s.io/client-go/rest"
)

// writeLifetime outlasts the API server's own limit of 60 s on a request.
const writeLifetime = 65 * time.Second

var errWriteTimeout = fmt.Errorf("no answer within %v: %w", writeLifetime, context.DeadlineExceeded)

// A RefusedError is a write that the guard did not send. Find it with errors.As.
type RefusedError struct {
	// Lease is the namespace and name of the guarding Lease.
	Lease string
	// Reason says why this process may not write.
	Reason string
}

// Error names the Lease and the reason.
func (e *RefusedError) Error() string {
	return fmt.Sprintf("write refused by the guard of Lease %s: %s", e.Lease, e.Reason)
}

// Guard returns a copy of cfg whose clients can write only while a term is
// open. At any other time a write fails with a [RefusedError], whatever its
// context. Reads, token reviews and access reviews always pass.
//
// A write that has been sent runs on when its caller gives up, and the release
// waits for its answer. Losing the lease cancels it. Exec, attach and port
// forwarding count as writes, and are checked only as they open.
//
// A nil Elector stands for no election, and refuses nothing.
func (e *Elector) Guard(cfg *rest.Config) *rest.Config {
	if cfg = rest.CopyConfig(cfg); e == nil {
		return cfg
	}
	var prefix string
	if server, _, err := rest.DefaultServerUrlFor(cfg); err == nil { // otherwise no client can be made
		prefix = strings.TrimSuffix(server.Path, "/")
	}
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return &guard{e, next, prefix} })
	return cfg
}

type guard struct {
	elector *Elector
	next    http.RoundTripper
	// prefix is the path of a server that is behind a proxy.
	prefix string
}

// A write is a request that was admitted and has no answer yet.
type write struct {
	method, path string
	cancel       context.CancelCauseFunc
}

var (
	reviewPath = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`^/apis/(authentication\.k8s|authorization\.k8s|authorization\.openshift)\.io/[^/]+/(namespaces/[^/]+/)?[a-z]+reviews$`)
	})
	// A WebSocket's Upgrade header is added below the guard, so go by the path too.
	streamPath = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`^/api/v1/namespaces/[^/]+/pods/[^/]+/(exec|attach|portforward)$`)
	})
)

// WrappedRoundTripper lets client-go reach the transport to close connections.
func (g *guard) WrappedRoundTripper() http.RoundTripper { return g.next }

func (g *guard) RoundTrip(req *http.Request) (*http.Response, error) {
	path := strings.TrimPrefix(req.URL.Path, g.prefix)
	switch method := cmp.Or(req.Method, http.MethodGet); {
	case req.Header.Get("Upgrade") != "" || strings.Contains(path, "/pods/") && streamPath().MatchString(path):
		answered, err := g.elector.admit(&write{method, path, func(error) {}})
		if err != nil {
			return nil, unsent(req, err)
		}
		answered()
	case method == http.MethodGet, method == http.MethodHead, method == http.MethodOptions:
	case method == http.MethodPost && reviewPath().MatchString(path):
	default:
		return g.write(req, path)
	}
	return g.next.RoundTrip(req)
}

func (g *guard) write(req *http.Request, path string) (*http.Response, error) {
	caller := req.Context()
	if caller.Err() != nil {
		return nil, unsent(req, caller.Err())
	}
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(caller))
	answered, err := g.elector.admit(&write{req.Method, path, cancel})
	if err != nil {
		cancel(nil)
		return nil, unsent(req, err)
	}
	detached := req.WithContext(ctx)
	detached.Cancel = nil //nolint:staticcheck // http.Client's timeout still cancels through it

	var resp *http.Response
	handOver := make(chan struct{})
	go func() {
		growStack(0)
		limit := time.AfterFunc(writeLifetime, func() { cancel(errWriteTimeout) })
		resp, err = g.next.RoundTrip(detached) //nolint:bodyclose // by the caller, or below
		limit.Stop()
		answered()
		if err != nil {
			err = cmp.Or(context.Cause(ctx), err)
			cancel(nil)
		}
		select {
		case handOver <- struct{}{}:
		case <-caller.Done():
			if err == nil {
				_ = resp.Body.Close()
			}
			cancel(nil)
		}
	}()

	select {
	case <-caller.Done():
		return nil, caller.Err()
	case <-handOver:
	}
	if err != nil {
		return nil, err
	}
	// The write is done, and the rest of the answer is the caller's to give up on.
	unhook := context.AfterFunc(caller, func() { cancel(caller.Err()) })
	resp.Body = &hookedBody{resp.Body, func() { unhook(); cancel(nil) }}
	return resp, nil
}

// admit counts w among the term's writes, until answered is called.
func (e *Elector) admit(w *write) (answered func(), err error) {
	var t *term
	var reason string
	e.glance(func(time.Time) {
		switch t = e.term; {
		case t == nil:
			reason = "this process has not been elected"
		case t.err != nil:
			reason = t.err.Error()
		case t.closing:
			reason = "this process is stepping down"
		case !t.opened:
			reason = "the term has not been opened yet"
		default:
			t.writes[w] = struct{}{}
		}
	})
	if reason != "" {
		e.metrics.refused.Inc()
		return nil, &RefusedError{Lease: e.leaseName(), Reason: reason}
	}
	return func() { e.glance(func(time.Time) { delete(t.writes, w) }) }, nil
}

// growStack has a new goroutine's stack copied once, while it is empty. Left to
// grow on the way down a transport, it would double the guard's cost.
//
//go:noinline
func growStack(i int) byte {
	var frame [6 << 10]byte
	return frame[i]
}

// unsent closes the body, as a RoundTripper must.
func unsent(req *http.Request, err error) error {
	if req.Body != nil {
		_ = req.Body.Close()
	}
	return err
}

type hookedBody struct {
	io.ReadCloser
	onClose func()
}

func (b *hookedBody) Close() error {
	defer b.onClose()
	return b.ReadCloser.Close()
}
