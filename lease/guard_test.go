package lease

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	// No test dials it: each replaces the transport or the dialer.
	nowhere    = "http://127.0.0.1:1"
	configMaps = "/api/v1/namespaces/ns/configmaps"
)

type transport func(*http.Request) (*http.Response, error)

func (f transport) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func respond(code int, body string) *http.Response {
	return &http.Response{StatusCode: code, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(strings.NewReader(body))}
}

// answerAfter is a server that takes d over each request.
func answerAfter(d time.Duration) transport {
	return func(req *http.Request) (*http.Response, error) {
		if !sleep.For(req.Context(), d) {
			return nil, req.Context().Err()
		}
		return respond(http.StatusOK, "{}"), nil
	}
}

func (e *Elector) guarded(t testing.TB, cfg rest.Config) *http.Client {
	client, err := rest.HTTPClientFor(e.Guard(&cfg))
	must(t, err)
	return client
}

func call(ctx context.Context, client *http.Client, method, path string) error {
	req, err := http.NewRequestWithContext(ctx, method, nowhere+path, strings.NewReader("{}"))
	if err != nil {
		return err
	}
	if strings.HasSuffix(path, "?upgrade") {
		req.Header.Set("Upgrade", "SPDY/3.1")
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, resp.Body)
	return errors.Join(err, resp.Body.Close())
}

func TestGuardTellsWritesFromReads(t *testing.T) {
	for request, isWrite := range map[string]bool{
		"GET " + configMaps:                          false,
		"GET " + configMaps + "/exec":                false,
		"GET /api/v1/namespaces/ns/pods/exec":        false,
		"GET /api/v1/namespaces/ns/pods/p/log":       false,
		"HEAD /healthz":                              false,
		"POST " + configMaps:                         true,
		"PUT " + configMaps + "/c":                   true,
		"PATCH " + configMaps + "/c":                 true,
		"DELETE " + configMaps:                       true,
		"GET /api/v1/namespaces/ns/pods/p/exec":      true,
		"GET /api/v1/namespaces/ns/pods/p/attach":    true,
		"GET /api/v1/nodes/n/proxy/exec?upgrade":     true,
		"POST /apis/example.com/v1/tokenreviews":     true,
		"POST /api/v1/namespaces/ns/pods/p/eviction": true,

		"POST /apis/authentication.k8s.io/v1/tokenreviews":                           false,
		"POST /apis/authorization.k8s.io/v1/subjectaccessreviews":                    false,
		"POST /apis/authorization.k8s.io/v1/namespaces/ns/localsubjectaccessreviews": false,
	} {
		for _, prefix := range []string{"", "/clusters/one"} {
			sent := false
			client := newElector(plain, "a").guarded(t, rest.Config{Host: nowhere + prefix, Transport: transport(func(*http.Request) (*http.Response, error) {
				sent = true
				return respond(http.StatusOK, ""), nil
			})})
			method, path, _ := strings.Cut(request, " ")
			_, refused := errors.AsType[*RefusedError](call(t.Context(), client, method, prefix+path))
			if refused != isWrite || sent == isWrite {
				t.Errorf("%s under %q: refused %v, sent %v", request, prefix, refused, sent)
			}
		}
	}
}

func TestGuardFollowsTheTerm(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		client := a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(time.Second)})
		post := func() error { return call(context.Background(), client, http.MethodPost, configMaps) }
		wantError(t, post(), "write refused by the guard of Lease ns/operator: this process has not been elected")

		first, err := a.Campaign(a.ctx)
		must(t, err)
		wantError(t, post(), "not been opened")
		first.Open()
		must(t, post())

		go func() { wantError(t, post(), "") }()
		synctest.Wait()
		go func() { wantError(t, first.Release(t.Context()), "") }()
		synctest.Wait()
		wantError(t, post(), "stepping down")
		time.Sleep(2 * time.Second)
		wantError(t, post(), "released")

		second, err := a.Campaign(a.ctx)
		must(t, err)
		first.Open()
		wantError(t, post(), "not been opened")
		second.Open()
		must(t, post())
		second.Abandon()
		wantError(t, post(), "abandoned")
	})
}

func TestGuardReadsTheClockWhenTheTimerIsLate(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		a.mustWin()
		time.Sleep(time.Second)
		// As after a freeze: the deadline has passed, and nothing has run since.
		a.turn <- struct{}{}
		a.Elector.locks[0].renewedAt = time.Now().Add(-w.renewDeadline)
		<-a.turn
		client := a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(0)})
		wantError(t, call(t.Context(), client, http.MethodPost, configMaps), "write refused by the guard of Lease ns/operator: lost the Lease")
	})
}

func TestReleaseWaitsForAWriteWhoseCallerGaveUp(t *testing.T) {
	for name, c := range map[string]struct{ callerTimeout, clientTimeout, takes, waits time.Duration }{
		"by its context":         {time.Second, 0, 30 * time.Second, 30 * time.Second},
		"by its client":          {time.Hour, time.Second, 30 * time.Second, 30 * time.Second},
		"and is never answered":  {time.Second, 0, time.Hour, writeLifetime},
		"unless it was not sent": {0, 0, time.Hour, 0},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, plain, func(t *testing.T, w *world) {
				a := w.spawn("a")
				term, began := a.mustWin(), time.Now()
				won := w.spawn("b").standBy()
				client := a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(c.takes), Timeout: c.clientTimeout})
				ctx, cancel := context.WithTimeout(t.Context(), c.callerTimeout)
				defer cancel()
				wantError(t, call(ctx, client, http.MethodPost, configMaps), "deadline exceeded")
				wantBetween(t, "the call", time.Since(began), 0, time.Second)
				must(t, term.Release(t.Context()))
				wantBetween(t, "the handover", (<-won).Sub(began), c.waits, c.waits+10*hop)
			})
		})
	}
}

func TestUnansweredWriteAtTheTimeoutForbidsTheRelease(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		log, term, result := a.logging(), a.mustWin(), make(chan error)
		client := a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(time.Hour)})
		go func() { result <- call(context.Background(), client, http.MethodPut, configMaps) }()
		synctest.Wait()

		ctx, cancel := context.WithTimeout(t.Context(), 7*time.Second)
		defer cancel()
		wantError(t, term.Release(ctx), "writes are unanswered: PUT "+configMaps)
		wantError(t, <-result, "abandoned, and the write may or may not have landed")
		log.wantOnce(t, "Waiting for writes in flight")
		renewals := w.count("a renew")
		time.Sleep(w.duration)
		want(t, "writes to the Lease", w.count("a renew")+w.count("a release"), renewals)
	})
}

func TestLossCancelsWritesAndARejoinGivesThemTheMargin(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		a.mustWin()
		client := a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(time.Hour)})
		time.AfterFunc(time.Second, func() { w.edit(func(r *record) { r.holder = "" }) })
		began := time.Now()
		err := call(context.Background(), client, http.MethodPost, configMaps)
		wantError(t, err, "its holder was blanked")
		want(t, "is a cancellation", errors.Is(err, context.Canceled), true)
		want(t, "time", time.Since(began), time.Second+hop)

		began = time.Now()
		a.mustWin()
		wantBetween(t, "the rejoin", time.Since(began), w.margin(), w.margin()+4*hop)
	})
}

func TestClosingIsAtomicWithAdmitting(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		var sent atomic.Int32
		client := a.guarded(t, rest.Config{Host: nowhere, Transport: transport(func(*http.Request) (*http.Response, error) {
			sent.Add(1)
			time.Sleep(5 * hop)
			if w.holder(w.lease) == "" {
				t.Error("a write was in flight after the release")
			}
			return respond(http.StatusOK, ""), nil
		})})
		for range 100 {
			term := a.mustWin()
			var writers sync.WaitGroup
			for range 8 {
				writers.Go(func() { _ = call(t.Context(), client, http.MethodPost, configMaps) })
			}
			must(t, call(t.Context(), client, http.MethodGet, configMaps))
			for range 8 {
				writers.Go(func() { _ = call(t.Context(), client, http.MethodPost, configMaps) })
			}
			must(t, term.Release(t.Context()))
			writers.Wait()
		}
		if sent.Load() < 900 {
			t.Errorf("only %d requests were sent", sent.Load())
		}
	})
}

// BenchmarkGuard has a transport that costs nothing, so the difference between
// its two results is what the guard adds to a write.
func BenchmarkGuard(b *testing.B) {
	server := newAPIServer()
	defer server.close()
	e, err := New(server.config(), Options{Namespace: "ns", Name: "operator", Profile: Kubernetes})
	must(b, err)
	defer e.Close(b.Context())
	term, err := e.Campaign(new(journal).into(b.Context()))
	must(b, err)
	term.Open()

	free := transport(func(*http.Request) (*http.Response, error) { return respond(http.StatusOK, ""), nil })
	for name, client := range map[string]*http.Client{"without": {Transport: free}, "with": e.guarded(b, rest.Config{Host: nowhere, Transport: free})} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				must(b, call(b.Context(), client, http.MethodPut, configMaps))
			}
		})
	}
}
