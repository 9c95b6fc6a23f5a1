//go:build soak

// Package soak holds the long runs against a real API server. They are built
// only with the tag soak, and sized by flags.
package soak

import (
	"flag"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/test/harness"
)

var (
	seed      = flag.Uint64("seed", 0, "The seed of the random faults. Zero picks one.")
	chaos     = flag.Duration("chaos", 3*time.Minute, "How long five replicas run under random faults.")
	handovers = flag.Int("handovers", 200, "How many graceful handovers to make.")
	rejoins   = flag.Int("rejoins", 200, "How many times one process loses the lease and rejoins, or starts and stops a group.")
)

func TestMain(m *testing.M) {
	harness.Main(m, controlplane.Options{}, harness.DemoOperator, harness.ControllerRuntime)
}
