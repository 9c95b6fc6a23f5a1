package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"sync"
	"time"
)

func (p *Proxy) handle(w http.ResponseWriter, req *http.Request) {
	if !p.admit() {
		panic(http.ErrAbortHandler)
	}
	defer p.running.Done()
	if !p.forward(w, req) {
		panic(http.ErrAbortHandler)
	}
}

// forward takes a request through its fault to the server and back. It reports
// false if the stream is to be reset.
func (p *Proxy) forward(w http.ResponseWriter, req *http.Request) bool {
	body, err := io.ReadAll(req.Body)
	if err != nil {
		return false
	}
	r := parse(p.name, req, body)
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
	if Write(r) {
		ctx = p.life
	}
	giveUp := ctx.Done()
	if fault.dropAbandoned {
		giveUp = req.Context().Done()
	}
	if !fault.hold(time.Now(), fault.holdRequest, giveUp) || fault.resetRequest {
		return false
	}
	if fault.throttle {
		w.Header().Set("Retry-After", "1")
		http.Error(w, "Too many requests, please try again later.", http.StatusTooManyRequests)
		return true
	}

	out, err := http.NewRequestWithContext(ctx, req.Method, p.upstream.Host+r.URI, bytes.NewReader(body))
	if err != nil {
		return false
	}
	out.Header = req.Header.Clone()
	recorded := func() {}
	if Write(r) {
		// The answer is to be decoded.
		out.Header.Del("Accept-Encoding")
		p.writing.RLock()
		recorded = sync.OnceFunc(p.writing.RUnlock)
		defer recorded()
	}
	advance(func(r *Request) { r.Reached = time.Now() })
	resp, err := p.transport.RoundTrip(out)
	if err != nil {
		return false
	}
	defer resp.Body.Close()

	var answer []byte
	if r.Verb != "watch" {
		if answer, err = io.ReadAll(resp.Body); err != nil {
			return false
		}
	}
	answered := time.Now()
	var stored Body
	if Write(r) {
		stored = decode(r.Resource, answer)
	}
	advance(func(r *Request) { r.Answered, r.Status, r.Stored = answered, resp.StatusCode, stored })
	recorded()
	if !fault.hold(answered, fault.holdAnswer, req.Context().Done()) || fault.resetAnswer {
		return false
	}

	maps.Copy(w.Header(), resp.Header)
	w.WriteHeader(resp.StatusCode)
	if r.Verb == "watch" {
		return p.stream(ctx, w, r, resp.Body)
	}
	_, err = w.Write(answer)
	return err == nil
}

// Flush returns once each write that has reached the server has its outcome in the
// record. A replica can learn of that from a watch, and exit, before the proxy does.
func (p *Proxy) Flush() {
	p.writing.Lock()
	defer p.writing.Unlock()
}

// stream copies a watch's events to the client. It reads ahead, so that a lag
// is counted from when the server sent each event and does not add up.
func (p *Proxy) stream(ctx context.Context, w http.ResponseWriter, watch Request, events io.Reader) bool {
	type chunk struct {
		data []byte
		err  error
		at   time.Time
	}
	chunks := make(chan chunk, 1024)
	p.running.Go(func() {
		buffer := make([]byte, 32<<10)
		for err := error(nil); err == nil; {
			var n int
			n, err = events.Read(buffer)
			select {
			case chunks <- chunk{bytes.Clone(buffer[:n]), err, time.Now()}:
			case <-ctx.Done():
				return
			}
		}
	})

	for http.NewResponseController(w).Flush() == nil {
		select {
		case <-ctx.Done():
			return false
		case c := <-chunks:
			if fault := p.rules.forEvents(watch); !fault.hold(c.at, fault.holdEvents, ctx.Done()) {
				return false
			}
			if _, err := w.Write(c.data); err != nil || c.err != nil {
				return errors.Is(c.err, io.EOF)
			}
		}
	}
	return false
}
