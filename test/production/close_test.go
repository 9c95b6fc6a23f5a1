package production

import (
	"context"
	"errors"
	"testing"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/metricsserver"
	"github.com/stepdown/stepdown/test/harness"
)

// It is not parallel, because the first stepdown.New in a process sets hooks that client-go
// reads without a lock in every request.
func TestClosingTheElectorShutsALeaderDown(t *testing.T) {
	s := harness.New(t, harness.DemoOperator)
	for name, rejoin := range map[string]bool{"exits": false, "rejoins": true} {
		opts := stepdown.Options{
			Name: name, Namespace: s.Namespace, Config: harness.ControlPlane().Config(), NoClientMetrics: true,
			Metrics: metricsserver.Options{MetricsAddress: "0", ProbeAddress: "0"},
		}
		opts.Lifecycle.Rejoin = rejoin
		op, err := stepdown.New(opts)
		must(t, err)
		op.Lead("loop", func(ctx context.Context) error {
			_ = op.Elector.Close(ctx)
			<-ctx.Done()
			return nil
		})

		// The timeout only turns a hang into a report.
		ctx, cancel := context.WithTimeout(klog.NewContext(t.Context(), klog.Logger{}), time.Minute)
		if err := op.Run(ctx); err == nil || errors.Is(ctx.Err(), context.DeadlineExceeded) {
			t.Errorf("%s: got %v, want Run to fail by itself", name, err)
		}
		cancel()
	}
}
