package proxy

import (
	"bytes"
	"context"
	"crypto/subtle"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

func (p *Proxy) handle(w http.ResponseWriter, req *http.Request) {
	if !p.admit() {
		panic(http.ErrAbortHandler)
	}
	defer p.running.Done()
	if p.token != "" {
		if subtle.ConstantTimeCompare([]byte(req.Header.Get("Authorization")), []byte("Bearer "+p.token)) != 1 {
			_ = writeStatus(w, Fail(http.StatusUnauthorized, "Unauthorized").failure)
			return
		}
		req.Header.Del("Authorization")
	}
	conn := req.Context().Value(connectionKey{}).(*connection)
	conn.retain()
	defer conn.release()
	if !p.forward(w, req, conn) {
		panic(http.ErrAbortHandler)
	}
}

// forward takes a request through its fault to the server and back. It reports
// false if the stream is to be reset.
func (p *Proxy) forward(w http.ResponseWriter, req *http.Request, conn *connection) bool {
	body, err := io.ReadAll(req.Body)
	if err != nil {
		return false
	}
	body = p.alias.Load().swap(req.URL.Path, body)
	r := parse(p.name, req, body)
	r.Connection = conn.id
	fault := p.rules.forRequest(r)
	r.Fault = fault.name
	advance := p.recorder.add(r)
	if Faulted(r) {
		abandoned := func() { advance(func(r *Request) { r.Abandoned = time.Now() }) }
		stop := context.AfterFunc(req.Context(), abandoned)
		defer func() {
			// A context is done a moment before its AfterFunc starts.
			if stop() && req.Context().Err() != nil {
				abandoned()
			}
		}()
	}

	// A write that is on the wire lands whether or not its sender waits for it.
	ctx := req.Context()
	if Write(r) && !fault.passCancellation {
		ctx = p.life
	}
	out, err := http.NewRequestWithContext(ctx, req.Method, p.upstream.Host+r.URI, bytes.NewReader(body))
	if err != nil {
		return false
	}
	out.Header = req.Header.Clone()

	if fault.deliver {
		conn.retain()
		p.running.Go(func() {
			defer conn.release()
			if fault.hold(r.Arrived, fault.holdRequest, ctx.Done()) {
				_, _, _ = p.exchange(conn, out, r, advance) //nolint:bodyclose // exchange closes the answer to a write
			}
		})
	}
	if fault.failure != nil {
		if fault.asServer {
			w.Header().Set("Audit-Id", "injected")
		}
		return writeStatus(w, fault.failure) == nil
	}
	giveUp := ctx.Done()
	if fault.dropAbandoned {
		giveUp = req.Context().Done()
	}
	if !fault.hold(r.Arrived, fault.holdRequest, giveUp) || fault.resetRequest {
		return false
	}

	resp, answer, err := p.exchange(conn, out, r, advance)
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	if !fault.hold(time.Now(), fault.holdAnswer, req.Context().Done()) || fault.resetAnswer {
		return false
	}
	maps.Copy(w.Header(), resp.Header)
	w.WriteHeader(resp.StatusCode)
	if r.Verb == "watch" {
		return p.stream(ctx, w, r, resp)
	}
	_, err = w.Write(p.alias.Load().swap(r.URI, answer))
	return err == nil
}

// exchange sends a request to the server, and records the outcome. It reads the
// whole answer and closes it, unless the request is a watch.
func (p *Proxy) exchange(conn *connection, out *http.Request, r Request, advance entry) (resp *http.Response, answer []byte, err error) {
	if Write(r) || r.Verb == "watch" || r.Resource == "leases" {
		out.Header.Del("Accept-Encoding") // The proxy looks inside these answers.
	}
	if Write(r) {
		p.writing.RLock()
		defer p.writing.RUnlock()
	}
	var upstream http.RoundTripper = conn.upstream
	if p.token != "" {
		if upstream, err = rest.HTTPWrappersForConfig(p.upstream, upstream); err != nil {
			return nil, nil, err
		}
	}
	advance(func(r *Request) { r.Reached = time.Now() })
	if resp, err = upstream.RoundTrip(out); err != nil {
		return nil, nil, err
	}
	if r.Verb != "watch" {
		defer resp.Body.Close()
		if answer, err = io.ReadAll(resp.Body); err != nil {
			return nil, nil, err
		}
	}
	answered := time.Now()
	var stored Body
	if Write(r) {
		stored = decode(r.Resource, answer)
	}
	advance(func(r *Request) { r.Answered, r.Status, r.Stored = answered, resp.StatusCode, stored })
	return resp, answer, nil
}

func writeStatus(w http.ResponseWriter, status *metav1.Status) error {
	if details := status.Details; details != nil && details.RetryAfterSeconds > 0 {
		w.Header().Set("Retry-After", fmt.Sprint(details.RetryAfterSeconds))
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(int(status.Code))
	return json.NewEncoder(w).Encode(status)
}

// Flush returns once each write that has reached the server has its outcome in the
// record. A replica can learn of that from a watch, and exit, before the proxy does.
func (p *Proxy) Flush() {
	p.writing.Lock()
	defer p.writing.Unlock()
}
