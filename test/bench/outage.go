package main

import (
	"context"
	"fmt"

	"github.com/stepdown/stepdown/test/harness"
	"github.com/stepdown/stepdown/test/parity"
)

var outageInformers = []int{2, 20, 200}

func outageRate(informers int) measure {
	return measure{"Requests a second in an outage", fmt.Sprint(informers, " informers"), count}
}

func outageRecovery(informers int) measure {
	return measure{"Work resumes after an outage", fmt.Sprint(informers, " informers"), seconds}
}

var outageSection = section{
	name: "outage",
	waits: func(b *bench, ctx context.Context) error {
		return together(outageInformers, func(informers int) error {
			return together(managers, func(c contender) error {
				return harness.Run(ctx, func(t harness.T) {
					// The mirror job has two informers of its own.
					perSecond, resumed := parity.Outage(t, b.setup(c), informers-2, b.outageLength)
					b.record(outageRate(informers), c, perSecond)
					b.record(outageRecovery(informers), c, resumed.Seconds())
				})
			})
		})
	},
	tables: func(p plan) []table {
		return []table{{
			"Requests a second in an outage",
			fmt.Sprintf("The server answers a leader 503, with no Retry-After, for %v. All its requests in the last third of that time are counted, the election's included.", p.outageLength),
			rowsFor(outageInformers, outageRate),
		}, {
			"Time until work resumes after that outage", "From the server's return to the answer to the next mirror write.", rowsFor(outageInformers, outageRecovery),
		}}
	},
}
