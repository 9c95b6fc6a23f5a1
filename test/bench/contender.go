package main

import (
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

	ours       = []contender{stepdown, adapter}
	peers      = []contender{clientGo, stockManager}
	contenders = slices.Concat(ours, peers)
)
