package main

import (
	"context"
	"strconv"
)

func crowdedHandover(n int) measure {
	return measure{"Handover", strconv.Itoa(n) + " replicas", seconds}
}

var replicaSection = section{
	name:  "replicas",
	timed: (*bench).crowds,
	tables: func(p plan) []table {
		return []table{{
			"Handover against replicas",
			"More standbys poll more often between them, which helps the peers. All of stepdown's hear of the release and race for the Lease, here on shared CPUs.",
			rowsFor(p.replicas, crowdedHandover),
		}}
	},
}

func (b *bench) crowds(ctx context.Context) error {
	for _, n := range b.replicas {
		for _, turn := range [][]contender{{stepdown}, {adapter}, peers} {
			err := b.withFleets(ctx, turn, kubernetesTimings, n-1, noArgs, func(ctx context.Context, fleets []*fleet) error {
				for range b.replicaRounds {
					if err := b.crowdedRound(ctx, fleets, n); err != nil {
						return err
					}
				}
				return nil
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// crowdedRound starts no process while a handover is being timed.
func (b *bench) crowdedRound(ctx context.Context, fleets []*fleet, n int) error {
	if err := together(fleets, func(f *fleet) error { return f.fill(ctx, n-1) }); err != nil {
		return err
	}
	return together(fleets, func(f *fleet) error {
		h, err := f.timeHandover(ctx)
		if err == nil {
			b.record(crowdedHandover(n), f.contender, h.seconds())
		}
		return err
	})
}
