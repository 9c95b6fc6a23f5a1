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

	"github.com/stepdown/stepdown/lease/internal/driver"
)

// The guard fences the program's writes.
//
// The problem: cancelling a context when the Lease is lost does not stop a leader
// from writing. A loop can ignore its context or use another one, a process can be
// frozen past its deadline and wake up in the middle of its work, and a request that
// has been sent can land after its caller has returned.
//
// The idea: every client that is built from a config shares its transport wrappers,
// so a wrapper sees each write just before it is sent. The guard asks the election
// to admit the write at that moment, and tells it when the write has finished.
//
// The invariant: a write is sent only during an open term and before its deadline,
// and the Lease is not released while a write is in flight.
//
// Why it holds: admission reads the clock, and does not rely on a timer having
// fired. It checks the term and counts the write in one update, under the same mutex
// that a release needs to close the guard. So a write is either counted before the
// guard closes, and then the release waits for it, or it is refused. The write stays
// counted until the server answers, even if its caller gives up.

// writeLifetime is how long the guard waits for an answer to a write. It is a little
// longer than the API server's own limit of 60 s on a request.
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
	if server, _, err := rest.DefaultServerUrlFor(cfg); err == nil { // on an error, no client can be made from cfg
		prefix = strings.TrimSuffix(server.Path, "/")
	}
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return &guard{elector: e, next: next, prefix: prefix} })
	return cfg
}

type guard struct {
	elector *Elector
	next    http.RoundTripper
	// prefix is the path in the server's URL, which a server behind a proxy can have.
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
	// client-go adds a WebSocket's Upgrade header after the guard has seen the
	// request, so streams are recognized by their path too.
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
		finished, err := g.admit(&write{method, path, func(error) {}})
		if err != nil {
			return nil, closeBody(req, err)
		}
		finished()
	case method == http.MethodGet, method == http.MethodHead, method == http.MethodOptions:
	case method == http.MethodPost && reviewPath().MatchString(path):
	default:
		return g.write(req, path)
	}
	return g.next.RoundTrip(req)
}

// write sends req under a context of its own, so that the guard learns the answer
// even if the caller gives up.
func (g *guard) write(req *http.Request, path string) (*http.Response, error) {
	caller := req.Context()
	if caller.Err() != nil {
		return nil, closeBody(req, caller.Err())
	}
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(caller))
	finished, err := g.admit(&write{req.Method, path, cancel})
	if err != nil {
		cancel(nil)
		return nil, closeBody(req, err)
	}
	detached := req.WithContext(ctx)
	detached.Cancel = nil //nolint:staticcheck // http.Client's timeout still cancels through it

	var resp *http.Response
	delivered := make(chan struct{})
	go func() {
		limit := time.AfterFunc(writeLifetime, func() { cancel(errWriteTimeout) })
		resp, err = g.next.RoundTrip(detached) //nolint:bodyclose // by the caller, or below
		limit.Stop()
		finished()
		if err != nil {
			err = cmp.Or(context.Cause(ctx), err)
			cancel(nil)
		}
		select {
		case delivered <- struct{}{}:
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
	case <-delivered:
	}
	if err != nil {
		return nil, err
	}
	// The write has been answered, so from here on the caller's context can cancel
	// the reading of the body.
	unhook := context.AfterFunc(caller, func() { cancel(caller.Err()) })
	resp.Body = &hookedBody{resp.Body, func() { unhook(); cancel(nil) }}
	return resp, nil
}

// admit asks the election whether w may be sent. If so, w counts as in flight until
// finished is called.
func (g *guard) admit(w *write) (finished func(), err error) {
	e := g.elector
	var t *term
	e.driver.Update(func(s driver.State) {
		if _, err = s.Admit(s.Now); err == nil {
			t = e.term
			t.writes[w] = struct{}{}
		}
	})
	if err != nil {
		e.metrics.refused.Inc()
		return nil, &RefusedError{Lease: e.opts.leaseName(), Reason: err.Error()}
	}
	return func() {
		e.driver.Update(func(driver.State) {
			t.state.WriteFinished()
			delete(t.writes, w)
		})
	}, nil
}

// closeBody closes the body of a request that will not be sent, as a RoundTripper
// must, and returns err.
func closeBody(req *http.Request, err error) error {
	if req.Body != nil {
		_ = req.Body.Close()
	}
	return err
}

// A hookedBody calls onClose when it is closed.
type hookedBody struct {
	io.ReadCloser
	onClose func()
}

func (b *hookedBody) Close() error {
	defer b.onClose()
	return b.ReadCloser.Close()
}
