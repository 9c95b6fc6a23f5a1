package main

import (
	"slices"

	"github.com/stepdown/stepdown/test/replica"
)

// A contender is one way to run the mirror job.
type contender struct {
	name    string
	program replica.Program
	// polls is true of the peers, whose times are seconds of waiting.
	polls bool
}

// Of each pair, the first keeps a status and the second is a plain reconciler.
var (
	stepdown = contender{"stepdown", replica.DemoOperator, false}
	adapter  = contender{"stepdown adapter", replica.ControllerRuntime, false}

	clientGo     = contender{"client-go", replica.ClientGo, true}
	stockManager = contender{"controller-runtime", replica.StockManager, true}

	ours       = []contender{stepdown, adapter}
	peers      = []contender{clientGo, stockManager}
	contenders = slices.Concat(ours, peers)
)
