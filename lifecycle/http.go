package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/stepdown/stepdown/internal/scope"
)

// GuardHTTP returns a transport that sends each request as a [Do]. Give it to the HTTP
// client of a cloud SDK. If next is nil, it uses [http.DefaultTransport].
//
// A standby can send no request through it, not even a GET, because some APIs act on one.
// A request counts until its response has arrived. If that is a stream, it counts until
// the body has been read or closed. A request that gets no response, or that a gateway
// answers with 502 or 504, has been cut off.
func (r *Runner) GuardHTTP(next http.RoundTripper) http.RoundTripper {
	return guardedTransport{r, cmp.Or(next, http.DefaultTransport)}
}

type guardedTransport struct {
	runner *Runner
	next   http.RoundTripper
}

func (t guardedTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	// The name goes into the log, so it leaves out the path and the query, which can hold secrets.
	caller := req.Context()
	e, err := beginEffect(caller, t.runner, req.Method+" "+req.URL.Host)
	if err != nil {
		if req.Body != nil {
			_ = req.Body.Close() // as a RoundTripper must
		}
		return nil, err
	}
	resp, err := t.send(e, req)
	if err != nil || resp.StatusCode == http.StatusSwitchingProtocols { // whose body is a connection
		e.end(false)
		e.cancel(nil)
		return resp, err
	}

	if resp.ContentLength >= 0 {
		e.end(false) // the server has its whole answer, so it has finished
	}
	// A stream may never end, so from here on the caller's stop does cancel the request.
	ignoreCaller := context.AfterFunc(caller, func() { e.cancel(context.Cause(caller)) })
	ignoreEnd := context.AfterFunc(e.ctx, func() { e.end(true) })
	resp.Body = &guardedBody{resp.Body, e, func() { ignoreCaller(); ignoreEnd(); e.end(false); e.cancel(nil) }}
	return resp, nil
}

// send ends the effect if it has been cut off, which includes a panic of the transport.
func (t guardedTransport) send(e *effect, req *http.Request) (*http.Response, error) {
	cutOff := true
	defer func() {
		if cutOff {
			e.end(true)
		}
	}()
	resp, err := t.next.RoundTrip(req.WithContext(e.ctx))
	if err != nil {
		cutOff = !scope.NeverSent(err)
		return nil, e.explain(err)
	}
	cutOff = resp.StatusCode == http.StatusBadGateway || resp.StatusCode == http.StatusGatewayTimeout
	return resp, nil
}

type guardedBody struct {
	io.ReadCloser
	effect  *effect
	onClose func()
}

func (b *guardedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		b.effect.end(!errors.Is(err, io.EOF))
	}
	return n, err
}

func (b *guardedBody) Close() error {
	defer b.onClose()
	return b.ReadCloser.Close()
}
