package harness

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"testing"

	"go.uber.org/goleak"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/process"
)

var shared *controlplane.ControlPlane

// ControlPlane returns the control plane that the tests of a package share.
func ControlPlane() *controlplane.ControlPlane { return shared }

// Main is a package's TestMain. It builds the programs, so that the compiler does
// not starve a test's replicas, runs the tests on one control plane, and checks
// for leaked goroutines.
func Main(m *testing.M, opts controlplane.Options, programs ...Program) {
	flag.Parse()
	process.UndoNohup()
	if err := run(m, opts, programs); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(m *testing.M, opts controlplane.Options, programs []Program) (err error) {
	ctx := context.Background()
	// A few chosen tests may need only one of the programs, which Scenario.Add builds.
	if flag.Lookup("test.run").Value.String() == "" {
		for _, program := range programs {
			// The tests that need the program report the error.
			_, _ = program.Build(ctx)
		}
	}
	if shared, err = StartControlPlane(ctx, opts); err != nil {
		return err
	}
	if m.Run() != 0 {
		return errors.Join(errors.New("some tests failed"), shared.Stop())
	}
	// controller-runtime's metadata informers leave this blocked on a send when they stop.
	filteredWatch := goleak.IgnoreTopFunction("k8s.io/apimachinery/pkg/watch.(*filteredWatch).loop")
	return errors.Join(shared.Stop(), goleak.Find(filteredWatch))
}
