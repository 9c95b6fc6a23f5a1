package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/stepdown/stepdown/test/harness"
)

// A contender is one way to run the mirror job.
type contender struct {
	name    string
	program harness.Program
	// polls is true of the peers, whose times are seconds of waiting.
	polls bool
}

// Of each pair, the first keeps a status and the second is a plain reconciler.
var (
	stepdown = contender{"stepdown", harness.DemoOperator, false}
	adapter  = contender{"stepdown adapter", harness.ControllerRuntime, false}

	clientGo     = contender{"client-go", harness.ClientGo, true}
	stockManager = contender{"controller-runtime", harness.StockManager, true}
	// coldManager is the stock manager with its default of starting informers only once
	// it leads. It takes part only where that is the subject.
	coldManager = contender{"controller-runtime, cold", harness.StockManager, true}

	ours       = []contender{stepdown, adapter}
	peers      = []contender{clientGo, stockManager}
	contenders = slices.Concat(ours, peers)
)

// addBaseline enters the demo operator of another checkout as a contender.
func addBaseline(checkout string) error {
	dir, err := filepath.Abs(filepath.Join(checkout, string(harness.DemoOperator)))
	if err == nil {
		_, err = os.Stat(dir)
	}
	if err != nil {
		return fmt.Errorf("-baseline must name a checkout of stepdown: %w", err)
	}
	ours = slices.Insert(ours, 1, contender{"baseline", harness.Program(dir), false})
	contenders = slices.Concat(ours, peers)
	return nil
}
