package ctrlruntime

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/stepdown/stepdown"
)

const anyPort = "127.0.0.1:0"

// serving runs a manager until the test ends, and returns the address of the one
// listener that stepdown has opened for it.
func serving(t *testing.T, opts manager.Options, runnables ...manager.Runnable) string {
	t.Helper()
	mgr, err := NewManager(&rest.Config{Host: "http://127.0.0.1", Transport: &world{t: t}}, opts, stepdown.Options{})
	if err != nil {
		t.Fatal(err)
	}
	for _, runnable := range runnables {
		if err := mgr.Add(runnable); err != nil {
			t.Fatal(err)
		}
	}

	addresses := make(chan string, 1)
	ctx := logr.NewContext(t.Context(), funcr.NewJSON(func(object string) {
		var line struct{ Msg, Address string }
		if json.Unmarshal([]byte(object), &line) == nil && line.Msg == "Listening" {
			addresses <- line.Address
		}
	}, funcr.Options{}))
	ended, end := context.WithCancel(t.Context())
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		defer end()
		if err := mgr.Start(ctx); err != nil {
			t.Error(err)
		}
	})

	select {
	case <-mgr.Elected():
	case <-ended.Done():
		t.FailNow()
	}
	return <-addresses
}

func expectPage(t *testing.T, url, token string, status int, part string) *tls.ConnectionState {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	if err != nil {
		t.Fatal(err)
	}
	req.Header.Set("Authorization", token)
	selfSigned := &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}
	resp, err := selfSigned.RoundTrip(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if body, err := io.ReadAll(resp.Body); err != nil || resp.StatusCode != status || !strings.Contains(string(body), part) {
		t.Errorf("%s: got %d and %.200q (%v), want %d and %q", url, resp.StatusCode, body, err, status, part)
	}
	return resp.TLS
}

func page(text string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) })
}

func needsToken(*rest.Config, *http.Client) (ctrlmetrics.Filter, error) {
	return func(_ logr.Logger, next http.Handler) (http.Handler, error) {
		return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			if req.Header.Get("Authorization") != "token" {
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			next.ServeHTTP(w, req)
		}), nil
	}, nil
}

func TestTheManagersFilterAndTLSOptionsGuardEveryPage(t *testing.T) {
	site := "https://" + serving(t, manager.Options{Metrics: ctrlmetrics.Options{
		BindAddress: anyPort, SecureServing: true, CertDir: t.TempDir(), FilterProvider: needsToken,
		TLSOpts:       []func(*tls.Config){func(c *tls.Config) { c.MaxVersion = tls.VersionTLS12 }},
		ExtraHandlers: map[string]http.Handler{"/extra": page("more")},
	}})
	for path, part := range map[string]string{"/metrics": "stepdown_phase", "/extra": "more", "/debug/lifecycle": "leading"} {
		expectPage(t, site+path, "", http.StatusUnauthorized, "")
		if version := expectPage(t, site+path, "token", http.StatusOK, part).Version; version != tls.VersionTLS12 {
			t.Errorf("got %s, want the manager's limit of TLS 1.2", tls.VersionName(version))
		}
	}
}

func TestSecureServingAloneAsksForNoToken(t *testing.T) {
	address := serving(t, manager.Options{Metrics: ctrlmetrics.Options{BindAddress: anyPort, SecureServing: true, CertDir: t.TempDir()}})
	expectPage(t, "https://"+address+"/metrics", "", http.StatusOK, "stepdown_phase")
}

func TestPprofAndAServerOfTheProgramsOwnAreServed(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", anyPort)
	if err != nil {
		t.Fatal(err)
	}
	profiles := serving(t, manager.Options{Metrics: ctrlmetrics.Options{BindAddress: addressOff}, PprofBindAddress: anyPort},
		&manager.Server{Name: "own", Server: &http.Server{Handler: page("hello")}, Listener: listener})
	expectPage(t, "http://"+profiles+"/debug/pprof/", "", http.StatusOK, "goroutine")
	expectPage(t, "http://"+listener.Addr().String(), "", http.StatusOK, "hello")
}
