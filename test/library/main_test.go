// Package library tries, on a real API server, what the mirror job does not use:
// each kind of informer and of client, webhooks, and the other examples.
package library

import (
	"context"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/metricsserver"
	"github.com/stepdown/stepdown/test/harness"
)

const (
	minimal   harness.Program = "examples/minimal"
	staged    harness.Program = "examples/staged"
	kubebuilt harness.Program = "test/library/kubebuilt"
)

// lasting outlasts any step of a test, so nothing happens by expiry.
var lasting = harness.Timings(10*time.Minute, 9*time.Minute, time.Second)

var (
	ever   time.Time
	create metav1.CreateOptions
)

func TestMain(m *testing.M) {
	harness.Main(m, controlplane.Options{}, minimal, staged, optionalCRD, perNamespace, kubebuilt, harness.StockManager, harness.ControllerRuntime)
}

// An embedded operator runs in the test's own process, as an administrator, behind
// a proxy. It cannot win until letIn is called.
type embedded struct {
	*harness.Scenario
	t     *testing.T
	proxy *proxy.Proxy
	opts  stepdown.Options
	letIn func()
}

func embed(t *testing.T) *embedded {
	t.Parallel()
	s := harness.New(t, "")
	p, err := proxy.Start("embedded", harness.ControlPlane().Config(), s.Recorder)
	s.Must(err)
	t.Cleanup(func() { s.Must(p.Close()) })
	return &embedded{s, t, p, stepdown.Options{
		Name: "mirror", Namespace: s.Namespace, Config: p.Config(),
		Lease:   lease.Options{Profile: lease.SingleNode, RetryPeriod: 250 * time.Millisecond},
		Metrics: metricsserver.Options{MetricsAddress: "0", ProbeAddress: "0"},
	}, p.Inject(proxy.Stall(), proxy.Claim)}
}

func (e *embedded) operator() *stepdown.Operator {
	op, err := stepdown.New(e.opts)
	e.Must(err)
	return op
}

// start runs an operator until stop is called or the test ends, which must be clean.
func (e *embedded) start(run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(klog.NewContext(context.Background(), ktesting.NewLogger(e.t, ktesting.NewConfig(ktesting.Verbosity(0)))))
	result := make(chan error, 1)
	go func() { result <- run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-result; err != nil {
			e.t.Error(err)
		}
	})
	e.t.Cleanup(stop)
	return stop
}

// campaigns waits until the operator is a standby that is about to win.
func (e *embedded) campaigns() { e.Await(ever, proxy.Claim, proxy.Faulted) }

// renews lets time pass.
func (e *embedded) renews(n int) {
	for since := time.Now(); n > 0; n-- {
		since = e.Await(since, proxy.Claim, proxy.Succeeded).Arrived
	}
}

func receive[T any](s *harness.Scenario, c <-chan T) (value T) {
	ctx := s.Context()
	select {
	case value = <-c:
	case <-ctx.Done():
		s.Must(ctx.Err())
	}
	return value
}
