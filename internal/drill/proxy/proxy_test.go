package proxy

import (
	"context"
	"encoding/pem"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"k8s.io/client-go/rest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	leasePath = "/apis/coordination.k8s.io/v1/namespaces/home/leases/lock"
	leaseJSON = `{"apiVersion":"coordination.k8s.io/v1","kind":"Lease","spec":{"holderIdentity":"a"}}`
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// start returns a proxy to a server that echoes, and a way to write a Lease through it.
func start(t *testing.T) (p *Proxy, put func(context.Context) (status int)) {
	return startWith(t, func(w http.ResponseWriter, req *http.Request) { _, _ = w.Write(must(io.ReadAll(req.Body))) })
}

func startWith(t *testing.T, handler http.HandlerFunc) (p *Proxy, put func(context.Context) (status int)) {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = true
	server.StartTLS()
	t.Cleanup(server.Close)
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	p = must(Start("a", &rest.Config{Host: server.URL, TLSClientConfig: rest.TLSClientConfig{CAData: ca}}, &Recorder{}))
	t.Cleanup(func() { _ = p.Close() })
	client := must(rest.HTTPClientFor(p.Config()))
	return p, func(ctx context.Context) int {
		resp, err := client.Do(must(http.NewRequestWithContext(ctx, http.MethodPut, p.Config().Host+leasePath, strings.NewReader(leaseJSON))))
		if err != nil {
			return 0
		}
		defer resp.Body.Close()
		return resp.StatusCode
	}
}

func TestWhatEachSideSeesOfAFault(t *testing.T) {
	for _, tc := range []struct {
		fault          Fault
		client, server int
	}{
		{Delay(time.Millisecond), http.StatusOK, http.StatusOK},
		{DelayAnswer(time.Millisecond), http.StatusOK, http.StatusOK},
		{LoseAnswer(), 0, http.StatusOK},
		{Reset(), 0, 0},
		{Throttle(), http.StatusTooManyRequests, 0},
		{Fail(http.StatusServiceUnavailable, "down"), http.StatusServiceUnavailable, 0},
	} {
		t.Run(tc.fault.String(), func(t *testing.T) {
			p, put := start(t)
			p.Inject(tc.fault.Once(), Claim, Object("home", "lock"))
			client := put(t.Context())
			if r := p.recorder.Requests(Faulted)[0]; client != tc.client || r.Status != tc.server {
				t.Errorf("the client saw %d and the record is %s, want %d and %d", client, r, tc.client, tc.server)
			}
			if second := put(t.Context()); second != http.StatusOK {
				t.Errorf("the next request got %d", second)
			}
		})
	}
}

// Were a delayed write dropped with its client, no test of a late write could fail.
func TestDelayedWriteLandsAfterItsClientHasLeft(t *testing.T) {
	p, put := start(t)
	lift := p.Inject(Delay(UntilLifted))
	ctx, leave := context.WithCancel(t.Context())
	go func() {
		defer leave()
		_, _ = p.recorder.Wait(ctx, time.Time{}, Faulted)
	}()
	put(ctx)
	must(p.recorder.Wait(t.Context(), time.Time{}, Abandoned))
	lift()
	if r := must(p.recorder.Wait(t.Context(), time.Time{}, Answered)); r.Stored.Holder() != "a" || r.Reached.Before(r.Abandoned) {
		t.Errorf("the record is %+v", r)
	}
}

func TestRefuseUntilHealed(t *testing.T) {
	p, put := start(t)
	p.Refuse()
	if status := put(t.Context()); status != 0 {
		t.Errorf("a refused request got %d", status)
	}
	if err := p.Heal(); err != nil {
		t.Fatal(err)
	}
	if status := put(t.Context()); status != http.StatusOK {
		t.Errorf("a request after healing got %d", status)
	}
}

func TestFailedWriteIsDeliveredLater(t *testing.T) {
	p, put := start(t)
	lift := p.Inject(FailAndDeliver(http.StatusBadGateway, "", UntilLifted))
	if status := put(t.Context()); status != http.StatusBadGateway || len(p.recorder.Requests(Answered)) > 0 {
		t.Errorf("the client saw %d, and the record is %v", status, p.recorder.Requests())
	}
	p.Cut()
	lift()
	must(p.recorder.Wait(t.Context(), time.Time{}, Succeeded))
}

func TestCancellationReachesTheServer(t *testing.T) {
	ctx, leave := context.WithCancel(t.Context())
	cancelled := make(chan struct{})
	p, put := startWith(t, func(_ http.ResponseWriter, req *http.Request) {
		leave()
		<-req.Context().Done()
		close(cancelled)
	})
	p.Inject(PassCancellation())
	put(ctx)
	<-cancelled
}

func TestANewConnectionIsNewToTheServerAndEscapesAFault(t *testing.T) {
	peers := make(chan string, 2)
	p, put := startWith(t, func(_ http.ResponseWriter, req *http.Request) { peers <- req.RemoteAddr })
	put(t.Context())
	p.Inject(Throttle(), p.OpenConnections())
	if status := put(t.Context()); status != http.StatusTooManyRequests {
		t.Errorf("the old connection got %d", status)
	}
	p.Cut()
	// The client may try once more on the connection that was cut.
	status := put(t.Context())
	if status != http.StatusOK {
		status = put(t.Context())
	}
	if status != http.StatusOK {
		t.Fatal("the new connection failed too")
	}
	if first, second := <-peers, <-peers; first == second {
		t.Errorf("the server saw both requests come from %s", first)
	}
}

func TestDropEventLosesOneWholeEvent(t *testing.T) {
	for contentType, frame := range map[string]func(string) string{
		"application/json": func(event string) string { return event + "\n" },
		"application/vnd.kubernetes.protobuf;stream=watch": func(event string) string { return "\x00\x00\x00\x03" + event },
	} {
		p, _ := startWith(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", contentType)
			_ = http.NewResponseController(w).Flush() // A watch has no Content-Length.
			_, _ = io.WriteString(w, frame("one")+frame("two")+frame("six")+frame("two"))
		})
		p.Inject(DropEvent("tw"))
		resp, err := must(rest.HTTPClientFor(p.Config())).Get(p.Config().Host + "/api/v1/secrets?watch=true")
		if err != nil {
			t.Fatal(err)
		}
		if got, want := string(must(io.ReadAll(resp.Body))), frame("one")+frame("six")+frame("two"); got != want {
			t.Errorf("%s: got %q, want %q", contentType, got, want)
		}
		_ = resp.Body.Close()
	}
}
