package stepdown

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"go.uber.org/goleak"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/metricsserver"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type noRequests struct{ t *testing.T }

func (n noRequests) RoundTrip(req *http.Request) (*http.Response, error) {
	n.t.Errorf("a request was made: %s %s", req.Method, req.URL)
	return nil, http.ErrServerClosed
}

func offline(t *testing.T) Options {
	return Options{
		Name: "web", Namespace: "shop",
		Config:  &rest.Config{Host: "http://127.0.0.1", Transport: noRequests{t}},
		Metrics: metricsserver.Options{MetricsAddress: "0", ProbeAddress: "0"},
	}
}

func TestConfigIsGuardedAndUnthrottled(t *testing.T) {
	opts := offline(t)
	op, err := New(opts)
	if err != nil {
		t.Fatal(err)
	}
	err = kubernetes.NewForConfigOrDie(op.Config).CoreV1().Pods("shop").Delete(t.Context(), "web", metav1.DeleteOptions{})
	if refused, ok := errors.AsType[*lease.RefusedError](err); !ok || refused.Lease != "shop/web" {
		t.Errorf("a write before the election got %v, want a refusal by shop/web", err)
	}
	if op.Config.QPS != -1 || opts.Config.QPS != 0 {
		t.Errorf("QPS is %v, and %v in the caller's config: want -1 and 0", op.Config.QPS, opts.Config.QPS)
	}
}

func TestAConfigThatIsReplacedAfterCompleteIsUnthrottledToo(t *testing.T) {
	opts := offline(t)
	if err := opts.Complete(); err != nil {
		t.Fatal(err)
	}
	opts.Config = offline(t).Config
	if op, err := New(opts); err != nil || op.Config.QPS != -1 {
		t.Errorf("got %+v and %v, want a QPS of -1", op, err)
	}
}

func TestGuardLetsWritesThroughWithoutAnElection(t *testing.T) {
	opts := offline(t)
	opts.LeaderElect = new(false)
	op, err := New(opts)
	if err != nil {
		t.Fatal(err)
	}
	other := op.Elector.Guard(&rest.Config{Host: "http://127.0.0.1", Transport: reached{}})
	if err := kubernetes.NewForConfigOrDie(other).CoreV1().Pods("shop").Delete(t.Context(), "web", metav1.DeleteOptions{}); !errors.Is(err, errReached) {
		t.Errorf("got %v, want the write to reach the transport", err)
	}
}

var errReached = errors.New("reached")

type reached struct{}

func (reached) RoundTrip(*http.Request) (*http.Response, error) { return nil, errReached }

func TestMistakesAreBadUsage(t *testing.T) {
	for want, spoil := range map[string]func(*Options){
		"set Options.Name":         func(o *Options) { o.Name = "" },
		"set Options.Name instead": func(o *Options) { o.Lease.Name = "other" },
		"No_Name":                  func(o *Options) { o.Name = "No_Name" },
		`namespace "a b" is`:       func(o *Options) { o.Namespace = "a b" },
		"use text or json":         func(o *Options) { o.LogFormat = "xml" },
		"have an elector already":  func(o *Options) { o.Lifecycle.Elector = new(lease.Elector) },
		"shutdown timeout is -2s":  func(o *Options) { o.Lifecycle.ShutdownTimeout = -2 * time.Second },
		"-1s":                      func(o *Options) { o.Lease.RetryPeriod = -time.Second },
		"an address with no colon": func(o *Options) { o.Metrics.ProbeAddress = "an address with no colon" },
	} {
		opts := offline(t)
		spoil(&opts)
		if _, err := New(opts); !errors.Is(err, lifecycle.ErrUsage) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want bad usage with %q", err, want)
		}
	}
}

func TestChangedFileStopsCleanly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		opts := offline(t)
		opts.LeaderElect, opts.RestartOnChange = new(false), []string{write(t, "settings", "old")}
		op, err := New(opts)
		if err != nil {
			t.Fatal(err)
		}
		op.Lead("editor", func(ctx context.Context) error {
			if time.Sleep(time.Minute); ctx.Err() != nil {
				return errors.New("stopped with the file unchanged")
			}
			if err := os.WriteFile(opts.RestartOnChange[0], []byte("new"), 0o600); err != nil {
				return err
			}
			if time.Sleep(time.Minute); ctx.Err() == nil {
				return errors.New("not stopped by the change")
			}
			return nil
		})
		if err := op.Run(t.Context()); err != nil {
			t.Error(err)
		}
	})
}

func write(t *testing.T, name, content string) (path string) {
	path = filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestASuppliedElectorGuardsTheConfig(t *testing.T) {
	type embedding struct{ *lease.Elector }
	opts := offline(t)
	elector, err := lease.New(opts.Config, lease.Options{Namespace: "shop", Name: "own"})
	if err != nil {
		t.Fatal(err)
	}
	for _, supplied := range []lifecycle.Elector{elector, embedding{elector}} {
		opts.LeaderElect, opts.Lifecycle.Elector = new(false), supplied
		op, err := New(opts)
		if err != nil {
			t.Fatal(err)
		}
		err = kubernetes.NewForConfigOrDie(op.Config).CoreV1().Pods("shop").Delete(t.Context(), "web", metav1.DeleteOptions{})
		if refused, ok := errors.AsType[*lease.RefusedError](err); !ok || refused.Lease != "shop/own" {
			t.Errorf("%T: a write before the election got %v, want a refusal by shop/own", supplied, err)
		}
		if op.Elector != elector || op.Metrics.Register(elector) == nil {
			t.Error("the supplied elector is not the Operator's, or its metrics are not served")
		}
	}
}

func TestLosingTheTransportWrappersFailsTheStart(t *testing.T) {
	wrapper := func(next http.RoundTripper) http.RoundTripper { return struct{ http.RoundTripper }{next} }
	for name, tc := range map[string]struct {
		change func(*Operator)
		works  bool
	}{
		"wrapped":  {func(op *Operator) { op.Config.Wrap(wrapper) }, true},
		"copied":   {func(op *Operator) { op.Config = rest.CopyConfig(op.Config) }, true},
		"assigned": {func(op *Operator) { op.Config.WrapTransport = wrapper }, false},
		"cleared":  {func(op *Operator) { op.Config.WrapTransport = nil }, false},
		"replaced": {func(op *Operator) { op.Config = &rest.Config{} }, false},
	} {
		opts := offline(t)
		opts.LeaderElect = new(false)
		op, err := New(opts)
		if err != nil {
			t.Fatal(err)
		}
		tc.change(op)
		worked := false
		op.Lead("loop", func(context.Context) error { worked = true; op.Stop("done"); return nil })
		err = op.Run(t.Context())
		if named := errors.Is(err, lifecycle.ErrUsage) && strings.Contains(err.Error(), "Config.Wrap"); worked != tc.works || named == tc.works {
			t.Errorf("%s: the loop ran: %v, and Run returned %v", name, worked, err)
		}
	}
}

// A foreignElector has no guard, and never wins.
type foreignElector struct{}

func (foreignElector) Close(context.Context) error { return nil }

func (foreignElector) Campaign(ctx context.Context) (lifecycle.Term, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestAnElectorWithoutAGuardIsGivenOne(t *testing.T) {
	opts := offline(t)
	opts.Config.Transport = reached{}
	opts.LeaderElect, opts.Lifecycle.Elector = new(false), foreignElector{}
	op, err := New(opts)
	if err != nil {
		t.Fatal(err)
	}
	for _, cfg := range []*rest.Config{op.Config, op.Guard(opts.Config)} {
		pods := kubernetes.NewForConfigOrDie(cfg).CoreV1().Pods("shop")
		if err := pods.Delete(t.Context(), "web", metav1.DeleteOptions{}); !strings.Contains(fmt.Sprint(err), "not leading") {
			t.Errorf("a standby's write got %v, want a refusal", err)
		}
		if _, err := pods.Get(t.Context(), "web", metav1.GetOptions{}); !errors.Is(err, errReached) {
			t.Errorf("a standby's read got %v, want it sent", err)
		}
	}
}

func TestAStoppedOperatorLeavesNothingInMemory(t *testing.T) {
	asked := make(chan struct{})
	notify := sync.OnceFunc(func() { close(asked) })
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		notify()
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	defer server.Close()

	runner := func() weak.Pointer[lifecycle.Runner] {
		opts := offline(t)
		opts.Config, opts.Lease.Profile = &rest.Config{Host: server.URL}, lease.Kubernetes
		op, err := New(opts)
		if err != nil {
			t.Fatal(err)
		}
		go func() { <-asked; op.Stop("done") }()
		if err := op.Run(klog.NewContext(t.Context(), klog.Logger{})); err != nil {
			t.Fatal(err)
		}
		return weak.Make(op.Runner)
	}()
	for range 100 {
		if runtime.GC(); runner.Value() == nil {
			return
		}
		time.Sleep(10 * time.Millisecond) // for cleanups, and timers that were stopped
	}
	t.Error("the Operator is still in memory")
}
