package main

import (
	"context"
	"slices"

	"github.com/stepdown/stepdown/test/harness"
)

// A contender is one way to run the mirror job.
type contender struct {
	name    string
	program harness.Program
	// flags are separated by spaces.
	flags string
	// polls is true of the peers, whose times are seconds of waiting.
	polls bool
}

// Of each pair, the first keeps a status and the second is a plain reconciler.
var (
	stepdown = contender{name: "stepdown", program: harness.DemoOperator}
	adapter  = contender{name: "adapter", program: harness.ControllerRuntime}

	clientGo     = contender{name: "client-go", program: harness.ClientGo, polls: true}
	stockManager = contender{name: "stock", program: harness.StockManager, polls: true}

	ours       = []contender{stepdown, adapter}
	peers      = []contender{clientGo, stockManager}
	contenders = slices.Concat(ours, peers)
)

// These take part only where their difference is the subject.
var (
	// coldManager starts its informers only once it leads.
	coldManager = contender{name: "stock, cold", program: harness.StockManager, polls: true}
	// defaultManager does so too, and leaves its Lease to expire.
	defaultManager = contender{name: "stock, default", program: harness.StockManager, flags: "--warm-up=false --release-on-cancel=false", polls: true}
)

// lastRelease builds our contenders as they were in the last release.
func lastRelease(ctx context.Context) (released []contender, err error) {
	for _, c := range ours {
		c.name += " at " + string(harness.LastRelease)
		if c.program, err = harness.LastRelease.Program(ctx, c.program); err != nil {
			return nil, err
		}
		released = append(released, c)
	}
	return released, nil
}
