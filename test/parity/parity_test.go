package parity

import (
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m, controlplane.Options{}, harness.StockManager) }

func TestFaults(t *testing.T) { tryAll(t, func(f Fault) bool { return !f.Slow }) }

// tryAll runs the chosen faults on the adapter. It also runs them on the stock
// manager wherever that recovers, which shows that the comparison is fair.
func tryAll(t *testing.T, chosen func(Fault) bool) {
	for _, fault := range Faults {
		for manager, adapter := range map[string]bool{"stock": false, "adapter": true} {
			if !chosen(fault) || fault.StopsStock && !adapter {
				continue
			}
			t.Run(fault.Name+"/"+manager, func(t *testing.T) {
				t.Parallel()
				harness.Pace(t)
				timings := harness.Timings(12*time.Second, 10*time.Second, time.Second)
				took := fault.Try(t, Setup{ControlPlane: harness.ControlPlane(), Adapter: adapter, Timings: timings})
				t.Logf("work resumed after %v", took.Round(time.Millisecond))
			})
		}
	}
}
