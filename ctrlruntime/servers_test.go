package ctrlruntime

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/stepdown/stepdown"
)

const anyPort = "127.0.0.1:0"

// serving runs a manager until the test ends, and returns the address of the one
// listener that stepdown has opened for it.
func serving(t *testing.T, opts manager.Options, setups ...func(Manager) error) string {
	t.Helper()
	mgr, err := NewManager(newAPIServer().config(), opts, stepdown.Options{})
	if err != nil {
		t.Fatal(err)
	}
	for _, setup := range setups {
		if err := setup(mgr); err != nil {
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
		func(mgr Manager) error {
			return mgr.Add(&manager.Server{Name: "own", Server: &http.Server{Handler: page("hello")}, Listener: listener})
		})
	expectPage(t, "http://"+profiles+"/debug/pprof/", "", http.StatusOK, "goroutine")
	expectPage(t, "http://"+listener.Addr().String(), "", http.StatusOK, "hello")
}

func TestProbesKeepTheirPathsAndTheStockRulesForNames(t *testing.T) {
	failing := func(*http.Request) error { return errors.New("out of cheese") }
	site := "http://" + serving(t, manager.Options{
		Metrics:                ctrlmetrics.Options{BindAddress: addressOff},
		HealthProbeBindAddress: anyPort, ReadinessEndpointName: "/healthz", LivenessEndpointName: "/alive",
	}, func(mgr Manager) error {
		return errors.Join(mgr.AddHealthzCheck("ping", failing), mgr.AddHealthzCheck("ping", healthz.Ping), mgr.AddReadyzCheck("lifecycle", failing))
	})
	expectPage(t, site+"/alive/ping", "", http.StatusOK, "ok")
	expectPage(t, site+"/healthz", "", http.StatusInternalServerError, "lifecycle-manager failed")
}

func TestAProbeAddressThatIsInUseFailsNewManager(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", anyPort)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	if _, err := NewManager(newAPIServer().config(), manager.Options{HealthProbeBindAddress: listener.Addr().String()}, stepdown.Options{}); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("got %v, want the address to be in use", err)
	}
}

func TestAWebhookServerIsNotCalledBeforeTheStart(t *testing.T) {
	var server struct{ webhook.Server } // any call panics
	inWorld(t, manager.Options{WebhookServer: &server}, func(t *testing.T, w *world) {
		if got := w.GetWebhookServer(); got != webhook.Server(&server) {
			t.Errorf("got a %T, want the program's server", got)
		}
	})
}

func TestTLSOptionsCanChooseAConfigForEachClient(t *testing.T) {
	chain, key, err := cert.GenerateSelfSignedCertKey("chosen", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	certificate, err := tls.X509KeyPair(chain, key)
	if err != nil {
		t.Fatal(err)
	}
	choose := func(c *tls.Config) {
		c.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
			return &tls.Config{Certificates: []tls.Certificate{certificate}}, nil
		}
	}
	address := serving(t, manager.Options{Metrics: ctrlmetrics.Options{BindAddress: anyPort, SecureServing: true, CertDir: t.TempDir(), TLSOpts: []func(*tls.Config){choose}}})
	if got := expectPage(t, "https://"+address+"/metrics", "", http.StatusOK, "stepdown_phase").PeerCertificates[0]; !got.Equal(certificate.Leaf) {
		t.Errorf("got the certificate of %s", got.Subject)
	}
}

func TestListenConfigAndHandlerOptsApply(t *testing.T) {
	var controlled, changed atomic.Bool
	opts := ctrlmetrics.Options{BindAddress: anyPort}
	opts.ListenConfig.Control = func(string, string, syscall.RawConn) error { controlled.Store(true); return nil }
	handlerOpts := reflect.ValueOf(&opts).Elem().FieldByName("HandlerOpts") // new in controller-runtime v0.25
	if handlerOpts.IsValid() {
		handlerOpts.Set(reflect.ValueOf([]func(*promhttp.HandlerOpts){func(*promhttp.HandlerOpts) { changed.Store(true) }}))
	}
	expectPage(t, "http://"+serving(t, manager.Options{Metrics: opts})+"/metrics", "", http.StatusOK, "stepdown_phase")
	if !controlled.Load() || changed.Load() != handlerOpts.IsValid() {
		t.Errorf("ListenConfig was used: %v. HandlerOpts was used: %v", controlled.Load(), changed.Load())
	}
}
