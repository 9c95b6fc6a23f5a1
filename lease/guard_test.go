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
	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/fakeapi"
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
	check.NoError(t, err)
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
		check.Error(t, post(), "write refused by the guard of Lease ns/operator: this process has not been elected")

		first, err := a.Campaign(a.ctx)
		check.NoError(t, err)
		check.Error(t, post(), "not been opened")
		first.Open()
		check.NoError(t, post())

		go func() { check.Error(t, post(), "") }()
		synctest.Wait()
		go func() { check.Error(t, first.Release(t.Context()), "") }()
		synctest.Wait()
		check.Error(t, post(), "stepping down")
		time.Sleep(2 * time.Second)
		check.Error(t, post(), "released")

		second, err := a.Campaign(a.ctx)
		check.NoError(t, err)
		first.Open()
		check.Error(t, post(), "not been opened")
		second.Open()
		check.NoError(t, post())
		second.Abandon()
		check.Error(t, post(), "abandoned")
	})
}

func TestGuardReadsTheClockWhenTheTimerIsLate(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		a.mustWin()
		time.Sleep(time.Second)
		// The process freezes until its deadline has passed. The write queues for the
		// mutex before the timer does, so it is the first thing to run afterwards.
		go a.pause(time.Now().Add(w.RenewDeadline))
		synctest.Wait()
		client := a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(0)})
		check.Error(t, call(t.Context(), client, http.MethodPost, configMaps), "write refused by the guard of Lease ns/operator: lost the Lease")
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
				check.Error(t, call(ctx, client, http.MethodPost, configMaps), "deadline exceeded")
				wantBetween(t, "the call", time.Since(began), 0, time.Second)
				check.NoError(t, term.Release(t.Context()))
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
		check.Error(t, term.Release(ctx), "writes are unanswered: PUT "+configMaps)
		check.Error(t, <-result, "abandoned, and the write may or may not have landed")
		log.WantOnce(t, "Waiting for writes in flight")
		renewals := w.count("a renew")
		time.Sleep(w.LeaseDuration)
		check.Equal(t, "writes to the Lease", w.count("a renew")+w.count("a release"), renewals)
	})
}

func TestLossCancelsWritesAndARejoinGivesThemTheMargin(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		a.mustWin()
		client := a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(time.Hour)})
		time.AfterFunc(time.Second, func() { w.edit(func(r *election.Record) { r.Holder = "" }) })
		began := time.Now()
		err := call(context.Background(), client, http.MethodPost, configMaps)
		check.Error(t, err, "its holder was blanked")
		check.Equal(t, "is a cancellation", errors.Is(err, context.Canceled), true)
		check.Equal(t, "time", time.Since(began), time.Second+hop)

		began = time.Now()
		a.mustWin()
		wantBetween(t, "the rejoin", time.Since(began), w.Margin(), w.Margin()+4*hop)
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
			check.NoError(t, call(t.Context(), client, http.MethodGet, configMaps))
			for range 8 {
				writers.Go(func() { _ = call(t.Context(), client, http.MethodPost, configMaps) })
			}
			check.NoError(t, term.Release(t.Context()))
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
	server := fakeapi.Start()
	defer server.Stop()
	e, err := New(server.Config(), Options{Namespace: "ns", Name: "operator", Profile: Kubernetes})
	check.NoError(b, err)
	defer e.Close(b.Context())
	term, err := e.Campaign(new(check.Log).Into(b.Context()))
	check.NoError(b, err)
	term.Open()

	free := transport(func(*http.Request) (*http.Response, error) { return respond(http.StatusOK, ""), nil })
	for name, client := range map[string]*http.Client{"without": {Transport: free}, "with": e.guarded(b, rest.Config{Host: nowhere, Transport: free})} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				check.NoError(b, call(b.Context(), client, http.MethodPut, configMaps))
			}
		})
	}
}
