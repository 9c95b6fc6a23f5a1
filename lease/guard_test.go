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

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/scope"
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

		"POST /api/v1/namespaces/ns/events":                   false,
		"PATCH /apis/events.k8s.io/v1/namespaces/ns/events/e": false,
		"DELETE /api/v1/namespaces/ns/events/e":               true,
		"POST /apis/example.com/v1/namespaces/ns/events":      true,
		"PUT /api/v1/namespaces/events":                       true,
		"PUT /api/v1/namespaces/ns/configmaps/events":         true,
		"POST /api/v1/namespaces/ns/serviceaccounts/s/token":  false,
		"PUT /api/v1/namespaces/ns/serviceaccounts/token":     true,

		"POST " + configMaps + "?dryRun=All":                        false,
		"PATCH /apis/example.com/v1/widgets/w/status?dryRun=All":    false,
		"POST " + configMaps + "?dryRun=":                           true,
		"POST /api/v1/namespaces/ns/services/s/proxy/do?dryRun=All": true,
		"POST /api/v1/namespaces/ns/pods/p/exec?dryRun=All":         true,
		"POST /other?dryRun=All":                                    true,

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
			_, refused := errors.AsType[*RefusedError](call(new(check.Log).Into(t.Context()), client, method, prefix+path))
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

func TestWhatTheReleaseWaitsForWhenACallerGivesUp(t *testing.T) {
	const s, quiet = time.Second, election.UncertainWriteWait
	byShutdown, byCaller := scope.ShutdownCause(context.Canceled), context.Canceled
	for name, c := range map[string]struct {
		cause                             error
		cancelAfter, clientTimeout, takes time.Duration
		// serverSees is how long the request stays open at the server.
		serverSees, handover time.Duration
	}{
		"cancelled by a shutdown":            {byShutdown, s, 0, 30 * s, 30 * s, 30 * s},
		"the same, under a client's timeout": {byShutdown, s, 2 * s, 30 * s, 30 * s, 30 * s},
		"the same, and never answered":       {byShutdown, s, 0, time.Hour, s + detachedWriteTimeout, s + detachedWriteTimeout + quiet},
		"cancelled by its caller":            {byCaller, s, 0, 30 * s, s, s + quiet},
		"cancelled by its client's timeout":  {byCaller, time.Hour, s, 30 * s, s, s + quiet},
		"cancelled before it was sent":       {byCaller, 0, 0, time.Hour, 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, plain, func(t *testing.T, w *world) {
				a := w.spawn("a")
				term, began := a.mustWin(), time.Now()
				won := w.spawn("b").standBy()
				var serverSaw atomic.Int64
				client := a.guarded(t, rest.Config{Host: nowhere, Timeout: c.clientTimeout, Transport: transport(func(req *http.Request) (*http.Response, error) {
					defer func() { serverSaw.Store(int64(time.Since(began))) }()
					return answerAfter(c.takes)(req)
				})})
				ctx, cancel := context.WithCancelCause(t.Context())
				defer time.AfterFunc(c.cancelAfter, func() { cancel(c.cause) }).Stop()
				synctest.Wait()

				err := call(ctx, client, http.MethodPost, configMaps)
				check.Equal(t, "the call was cut short", errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded), true)
				wantBetween(t, "the call", time.Since(began), 0, time.Second)
				check.NoError(t, term.Release(t.Context()))
				wantBetween(t, "the handover", (<-won).Sub(began), c.handover, c.handover+10*hop)
				check.Equal(t, "time at the server", time.Duration(serverSaw.Load()), c.serverSees)
			})
		})
	}
}

func TestACallerThatWaitsIsNeverCutOff(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		a.mustWin()
		client := a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(time.Hour)})
		check.NoError(t, call(t.Context(), client, http.MethodPost, "/api/v1/namespaces/ns/services/s/proxy/backup"))
	})
}

func TestAnUncertainWriteDelaysTheRelease(t *testing.T) {
	const quiet = election.UncertainWriteWait
	//nolint:bodyclose // the client closes the answers
	for name, c := range map[string]struct {
		answer       *http.Response
		err          error
		later, waits time.Duration
	}{
		"created":             {answer: respond(http.StatusCreated, "")},
		"conflict":            {answer: respond(http.StatusConflict, "")},
		"throttled":           {answer: respond(http.StatusTooManyRequests, "")},
		"connection refused":  {err: errRefused},
		"etcd timed out":      {answer: ownFailure(http.StatusInternalServerError), waits: quiet},
		"a moment before":     {answer: ownFailure(http.StatusGatewayTimeout), later: quiet / 5, waits: quiet * 4 / 5},
		"a long while before": {answer: ownFailure(http.StatusGatewayTimeout), later: quiet},

		// The server may work on these until their deadline, which is 5 s.
		"connection reset":   {err: errReset, waits: 5*time.Second + quiet},
		"a proxy's 502":      {answer: respond(http.StatusBadGateway, ""), waits: 5*time.Second + quiet},
		"a proxy's 504":      {answer: respond(http.StatusGatewayTimeout, ""), later: 2 * time.Second, waits: 3*time.Second + quiet},
		"after the deadline": {err: errReset, later: 7 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, plain, func(t *testing.T, w *world) {
				a := w.spawn("a")
				term, won := a.mustWin(), w.spawn("b").standBy()
				_ = call(t.Context(), a.guarded(t, rest.Config{Host: nowhere, Transport: transport(func(*http.Request) (*http.Response, error) {
					return c.answer, c.err
				})}), http.MethodPut, configMaps+"?timeout=5s")
				time.Sleep(c.later)
				began := time.Now()
				check.NoError(t, term.Release(t.Context()))
				wantBetween(t, "the handover", (<-won).Sub(began), c.waits, c.waits+5*hop)
			})
		})
	}
}

func TestOnlyRealDryRunsOfDeletesPass(t *testing.T) {
	for _, contentType := range []string{"application/json", "application/vnd.kubernetes.protobuf"} {
		cfg := &rest.Config{Host: nowhere, Transport: answerAfter(0), ContentConfig: rest.ContentConfig{ContentType: contentType}}
		client := corev1client.NewForConfigOrDie(newElector(plain, "a").Guard(cfg))
		ctx := new(check.Log).Into(t.Context())
		check.NoError(t, client.ConfigMaps("ns").Delete(ctx, "c", metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}}))
		check.Error(t, client.ConfigMaps("ns").Delete(ctx, "c", metav1.DeleteOptions{}), "write refused")
		// The server would ignore this query, and delete the object.
		misleading := client.RESTClient().Delete().Namespace("ns").Resource("configmaps").Name("c").Param("dryRun", "All").Body(&metav1.DeleteOptions{})
		check.Error(t, misleading.Do(ctx).Error(), "write refused")
	}
}

func TestWriteBeforeFirstTerm(t *testing.T) {
	inWorld(t, Options{Profile: Kubernetes, WriteBeforeFirstTerm: true}, func(t *testing.T, w *world) {
		a := w.spawn("a")
		client := a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(0)})
		post := func() error { return call(a.ctx, client, http.MethodPost, configMaps) }
		check.NoError(t, post())

		first, err := a.Campaign(a.ctx)
		check.NoError(t, err)
		check.NoError(t, post())
		w.outage(outages["refused"])
		<-first.Lost()
		check.Error(t, post(), "lost the Lease")

		w.heal()
		second, err := a.Campaign(a.ctx)
		check.NoError(t, err)
		check.Error(t, post(), "not been opened")
		second.Open()
		check.NoError(t, post())
	})
}

func TestTheFirstTermAdoptsTheWritesOfTheStandby(t *testing.T) {
	for _, lost := range []bool{false, true} {
		inWorld(t, Options{Profile: Kubernetes, WriteBeforeFirstTerm: true}, func(t *testing.T, w *world) {
			a, result, began := w.spawn("a"), make(chan error, 1), time.Now()
			client := a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(time.Minute)})
			go func() { result <- call(t.Context(), client, http.MethodPost, configMaps) }()
			synctest.Wait()
			term := a.mustWin()
			if lost {
				w.outage(outages["refused"])
				check.Error(t, <-result, "may or may not have landed")
				return
			}
			check.NoError(t, term.Release(t.Context()))
			wantBetween(t, "the release", time.Since(began), time.Minute, time.Minute+5*hop)
			check.NoError(t, <-result)
		})
	}
}

// The fake transport returns ctx.Err(), as the HTTP/2 transport does.
func TestACancelledWriteFailsAsItWouldWithoutTheGuard(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		a.mustWin()
		client := a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(time.Hour)})

		ctx, cancel := context.WithCancelCause(t.Context())
		time.AfterFunc(time.Second, func() { cancel(errConflict) })
		check.Equal(t, "after a cancellation", errors.Unwrap(call(ctx, client, http.MethodPut, configMaps)), context.Canceled)

		ctx, stop := context.WithTimeoutCause(t.Context(), time.Second, errConflict)
		defer stop()
		check.Equal(t, "after a deadline", errors.Unwrap(call(ctx, client, http.MethodPut, configMaps)), context.DeadlineExceeded)
	})
}

func TestFirstRefusalOfEachKindIsLogged(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		log, client := a.logging(), a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(0)})
		refuse := func(method, path string) {
			check.Error(t, call(a.ctx, client, method, path), "write refused")
			synctest.Wait()
		}
		refuse(http.MethodPut, configMaps+"/one")
		refuse(http.MethodPut, configMaps+"/two")
		log.WantOnce(t, "set WriteBeforeFirstTerm")
		log.WantOnce(t, "PUT "+configMaps+"/one")
		refuse(http.MethodPut, "/api/v1/namespaces/ns/secrets/one")
		log.WantOnce(t, "secrets/one")

		check.NoError(t, a.mustWin().Release(t.Context()))
		refuse(http.MethodPut, configMaps+"/one")
		refuse(http.MethodPut, configMaps+"/one")
		log.WantOnce(t, "after every write loop had returned")

		a.mustWin().Abandon()
		refuse(http.MethodPatch, configMaps+"/one")
		check.Equal(t, "lines for a refusal that is expected", len(log.Matching("PATCH")), 0)
	})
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

func TestLossCancelsWritesAndARejoinWaitsForTheirDeadline(t *testing.T) {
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

		a.mustWin()
		wantBetween(t, "the rejoin", time.Since(began), w.LeaseDuration-4*hop, w.LeaseDuration)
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
