package lease

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/apirequest"
	"github.com/stepdown/stepdown/internal/bypass"
	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lease/internal/driver"
	"github.com/stepdown/stepdown/lease/internal/election"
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
// to admit the write at that moment, passes the election's deadline on to the API server,
// and tells the election how the write ended.
//
// The invariant: a write is admitted only during an open term and before its deadline.
// The server gives up on it before any standby could take the Lease. And the Lease is not
// released while a write is in flight, or may still land.
//
// Why it holds: admission reads the clock, and does not rely on a timer having
// fired. It checks the term and counts the write in one update, under the same mutex
// that a release needs to close the guard. So a write is either counted before the
// guard closes, and then the release waits for it, or it is refused. The update that
// stops counting a write also starts its quiet period, so no release fits in between.
// The server enforces the deadline by itself, so that holds even if we freeze.

// detachedWriteTimeout is how long a write may run on after a shutdown has cancelled
// its caller. It is a little longer than the API server's own limit of 60 s.
const detachedWriteTimeout = 65 * time.Second

// Guard returns a copy of cfg whose clients can write only while a term is open. At
// any other time a write fails with a [RefusedError], whatever its context. Reads,
// Events, dry runs, token requests, token reviews and access reviews always pass.
// Exec, attach and port forwarding count as writes, and are checked only as they open.
// [Options.WriteBeforeFirstTerm] also lets writes pass until the first term opens.
//
// Each write tells the server, in the timeout parameter, to give up on it before a standby
// could take the Lease. If one runs out of that time, or of the part that it may spend in the
// server's queue, the Elector lengthens its claim on the Lease, so that the caller's next
// attempt gets the server's full minute.
//
// A caller can cancel a write as usual. But if it is a lifecycle.Runner's shutdown that
// cancels the caller's context, the call returns while the write runs on, and the release
// waits for its answer. After a write that was cancelled or got a 5xx from the API server,
// the release waits half a second, because the write may still land. After one that lost
// its connection or got a 5xx from a proxy, it waits for that write's deadline. Losing the
// Lease cancels all writes.
//
// If cfg is for the Elector's own API server, the Elector also checks the HTTP/2
// connections of its clients, and replaces any that stops delivering.
//
// A nil Elector stands for no election, and refuses nothing.
func (e *Elector) Guard(cfg *rest.Config) *rest.Config {
	if cfg = rest.CopyConfig(cfg); e == nil {
		return cfg
	}
	prefix := apirequest.Prefix(cfg)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return &guard{elector: e, next: e.connections.Wrap(next), prefix: prefix}
	})
	return cfg
}

type guard struct {
	elector *Elector
	next    http.RoundTripper
	// prefix is the path in the server's URL, which a server behind a proxy can have.
	prefix string
}

// A termEndedError is the cause with which the end of a term cancels a write.
type termEndedError struct{ error }

func (e termEndedError) Unwrap() error { return e.error }

// WrappedRoundTripper lets client-go reach the transport to close connections.
func (g *guard) WrappedRoundTripper() http.RoundTripper { return g.next }

func (g *guard) RoundTrip(req *http.Request) (*http.Response, error) {
	bypass.Expect(req)
	switch info := apirequest.Parse(req, g.prefix); info.Effect {
	case apirequest.Write:
		return g.write(req, info)
	case apirequest.Stream:
		finished, err := g.admit(req.Context(), info, &work{cancel: func(error) {}})
		if err != nil {
			return nil, closeBody(req, err)
		}
		finished(election.Certain)
	case apirequest.Harmless:
	}
	return g.next.RoundTrip(req)
}

// write sends req under a context of its own. That lets a lost Lease cancel the write,
// and lets the write outlive a caller that a shutdown has cancelled.
func (g *guard) write(req *http.Request, info apirequest.Info) (*http.Response, error) {
	caller := req.Context()
	if caller.Err() != nil {
		return nil, closeBody(req, caller.Err())
	}
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(caller))
	w := &work{cancel: cancel, timeout: callersTimeout(req.URL)}
	finished, err := g.admit(caller, info, w)
	if err != nil {
		cancel(nil)
		return nil, closeBody(req, err)
	}
	detached := req.WithContext(ctx)
	detached.Cancel = nil                   //nolint:staticcheck // http.Client's timeout closes this channel, and also ends the caller's context
	if w.timeout > 0 && !info.IsProxied() { // a proxy would pass the parameter on to its backend
		detached.URL = withTimeout(req.URL, w.timeout)
	}

	var resp *http.Response
	done := make(chan struct{})
	go func() {
		defer close(done)
		resp, err = g.next.RoundTrip(detached) //nolint:bodyclose // the caller or discardAnswer closes it
		if err == nil {
			w.status = resp.StatusCode
		}
		finished(outcomeOf(ctx, resp, err))
	}()

	select {
	case <-done:
	case <-caller.Done():
		if scope.CancelledByShutdown(caller, *g.elector.runner.Load()) {
			go discardAnswer(done, &resp, cancel)
			return nil, caller.Err()
		}
		// Wait until the transport has aborted the request, as the caller would without
		// the guard. Otherwise the caller's next write could overtake this one.
		cancel(context.Cause(caller))
		<-done
	}
	if err != nil {
		defer cancel(nil)
		if ended, ok := errors.AsType[termEndedError](context.Cause(ctx)); ok {
			return nil, ended
		}
		return nil, asCallerSees(caller, err)
	}
	// The write has been answered, so any cancellation may end the reading of the body.
	unhook := context.AfterFunc(caller, func() { cancel(context.Cause(caller)) })
	resp.Body = &answerBody{resp.Body, caller, func() { unhook(); cancel(nil) }}
	return resp, nil
}

// asCallerSees returns the error that the transport would have returned under the
// caller's own context. Under the write's, a passed deadline looks like a cancellation.
func asCallerSees(caller context.Context, err error) error {
	if errors.Is(err, context.Canceled) {
		return cmp.Or(caller.Err(), err)
	}
	return err
}

// discardAnswer sees a write to its end after its caller has returned. *resp may be
// read once done is closed.
func discardAnswer(done <-chan struct{}, resp **http.Response, cancel context.CancelCauseFunc) {
	defer cancel(nil)
	defer time.AfterFunc(detachedWriteTimeout, func() { cancel(context.DeadlineExceeded) }).Stop()
	if <-done; *resp != nil {
		_ = (*resp).Body.Close()
	}
}

// callersTimeout returns the timeout parameter of a request, or zero.
func callersTimeout(u *url.URL) time.Duration {
	timeout, _ := time.ParseDuration(u.Query().Get("timeout"))
	return max(0, timeout)
}

func withTimeout(original *url.URL, timeout time.Duration) *url.URL {
	u, query := *original, original.Query()
	query.Set("timeout", timeout.String())
	u.RawQuery = query.Encode()
	return &u
}

// outcomeOf judges the result of a write that was sent under ctx.
func outcomeOf(ctx context.Context, resp *http.Response, err error) election.Outcome {
	switch {
	case err == nil && !election.UncertainStatus(resp.StatusCode), err != nil && election.Rejected(err):
		return election.Certain
	case err == nil && isFromAPIServer(resp):
		return election.Uncertain // it has stopped working on the write
	case err != nil && ctx.Err() != nil:
		return election.Uncertain // the transport tells the server, which stops at once
	default:
		// A balancer has cut our side of the connection, or a proxy has given up. The server
		// may have heard of neither.
		return election.Disconnected
	}
}

// isFromAPIServer tells the server's own failure from one that a proxy has made up. The
// server gives each response an audit ID. It answers in plain text only where it is a proxy
// itself, for an aggregated API.
func isFromAPIServer(resp *http.Response) bool {
	return resp.Header.Get("Audit-Id") != "" && !strings.HasPrefix(resp.Header.Get("Content-Type"), "text/")
}

// admit asks the election whether a write may be sent, and waits for a longer claim if
// the write needs one. The write then counts as in flight until finished is called.
func (g *guard) admit(ctx context.Context, info apirequest.Info, w *work) (finished func(election.Outcome), err error) {
	e := g.elector
	w.name = info.String()
	var advice string
	decided := e.driver.Await(ctx, func(s driver.State) bool {
		switch {
		case e.opts.WriteBeforeFirstTerm && s.LastTerm() == nil:
			e.standbyWrites[w] = struct{}{}
		case s.LengthenFor(s.Now, w.name):
			return false
		default:
			if err = e.admit(s, w); err != nil {
				advice = refusalAdvice(s)
			}
		}
		return true
	})
	if !decided {
		return nil, ctx.Err()
	}
	if err != nil {
		e.metrics.refused.Inc()
		e.refusals.log(ctx, e.logger(ctx), advice, info)
		return nil, &RefusedError{Lease: e.opts.leaseName(), Reason: err.Error()}
	}

	// A group's stop waits for a write for as long as a release would.
	settle := scope.GroupOf(ctx).BeginWrite()
	return func(outcome election.Outcome) {
		var wait time.Duration
		e.driver.Update(func(s driver.State) {
			if delete(e.standbyWrites, w); w.ticket != nil {
				if !info.IsProxied() {
					w.ticket.NoteWriteTime(s.Now, w.name, w.status)
				}
				wait = w.finish(s, outcome).Sub(s.Now)
			}
		})
		if wait > 0 {
			time.AfterFunc(wait, settle)
		} else {
			settle()
		}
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

// An answerBody is the body of the answer to a write.
type answerBody struct {
	io.ReadCloser
	caller  context.Context
	onClose func()
}

func (b *answerBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	return n, asCallerSees(b.caller, err)
}

func (b *answerBody) Close() error {
	defer b.onClose()
	return b.ReadCloser.Close()
}
