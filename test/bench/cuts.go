package main

import (
	"context"
	"fmt"
	"time"

	"github.com/stepdown/stepdown/test/harness"
	"github.com/stepdown/stepdown/test/parity"
)

const (
	cutObjects  = 2_000
	cuts        = 4
	cutInterval = 30 * time.Second
)

var (
	cutKilobytes = measure{"Cut connections", "Kilobytes", count}
	cutLists     = measure{"Cut connections", "Lists", count}
)

var cutSection = section{
	name: "cuts",
	waits: func(b *bench, ctx context.Context) error {
		return together(managers, func(c contender) error {
			return harness.Run(ctx, func(t harness.T) {
				bytes, lists := parity.Cuts(t, b.setup(c), cutObjects, cuts, cutInterval)
				b.record(cutKilobytes, c, float64(bytes)/1000)
				b.record(cutLists, c, float64(lists))
			})
		})
	},
	tables: func(plan) []table {
		return []table{{
			"Behind a balancer that cuts connections",
			fmt.Sprintf("A leader and a standby with %s that do not change. All their connections are cut every %v, for %v. "+
				"The bytes are those of both directions, with TLS and the election.", objects(cutObjects), cutInterval, cuts*cutInterval),
			[]measure{cutKilobytes, cutLists},
		}}
	},
}
