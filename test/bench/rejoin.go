package main

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

const outage = 21 * time.Second

var (
	outageExit = measure{"Outage", "the process exits", yesOrNo}
	rejoinTime = measure{"Outage", "the server's return to holding the Lease", seconds}
)

var rejoinSection = section{
	name:  "rejoin",
	waits: (*bench).outages,
	tables: func(plan) []table {
		return []table{{
			"API server away for 21 to 23 s",
			"The only replica's connections are cut and refused. Rejoin is on for stepdown and its adapter.",
			[]measure{outageExit, rejoinTime},
		}}
	},
}

func (b *bench) outages(ctx context.Context) error {
	args := func(c contender) []string {
		if !c.polls {
			return []string{"--leader-elect-rejoin"}
		}
		return nil
	}
	of := slices.Concat(slices.Repeat([]contender{stepdown, adapter}, b.slowSamples), slices.Repeat(peers, b.faultRounds))
	return b.withFleets(ctx, of, kubernetesTimings, 0, args, func(ctx context.Context, fleets []*fleet) error {
		return together(fleets, func(f *fleet) error {
			f.leader.Proxy.Refuse()
			if err := sleep(ctx, outage+rand.N(f.timings.RetryPeriod)); err != nil {
				return err
			}
			exited := f.leader.Exited()
			b.record(outageExit, f.contender, oneIf(exited))
			if exited {
				return nil
			}

			back := time.Now()
			if err := f.leader.Proxy.Heal(); err != nil {
				return err
			}
			claim, err := f.leader.Await(ctx, back, proxy.Claim, proxy.Succeeded)
			if err == nil {
				b.record(rejoinTime, f.contender, claim.Answered.Sub(back).Seconds())
			}
			return err
		})
	})
}
