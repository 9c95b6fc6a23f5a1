package parity

import (
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/test/harness"
)

func TestMain(m *testing.M) {
	harness.Main(m, controlplane.Options{}, harness.StockManager, harness.Reaper)
}

func TestFaults(t *testing.T) { tryAll(t, true, func(f Fault) bool { return !f.Slow }) }

// tryAll runs the chosen faults on the adapter, or else on the stock manager.
func tryAll(t *testing.T, adapter bool, chosen func(Fault) bool) {
	for _, fault := range Faults {
		if !chosen(fault) {
			continue
		}
		t.Run(fault.Name, func(t *testing.T) {
			t.Parallel()
			harness.Pace(t)
			timings := harness.Timings(12*time.Second, 10*time.Second, time.Second)
			took := fault.Try(t, Setup{ControlPlane: harness.ControlPlane(), Adapter: adapter, Timings: timings})
			t.Logf("work resumed after %v", took.Round(time.Millisecond))
		})
	}
}
