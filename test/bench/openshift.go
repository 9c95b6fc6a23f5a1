package main

import (
	"context"
	"slices"
	"sync"
)

var openShiftHandover = measure{"Handover", "OpenShift timings", seconds}

var openShiftSection = section{
	name: "openshift",
	waits: func(b *bench, ctx context.Context) error {
		for range b.pollRounds {
			if err := b.openShiftHandovers(ctx, peers); err != nil {
				return err
			}
		}
		return nil
	},
	timed: func(b *bench, ctx context.Context) error { return b.openShiftHandovers(ctx, ours) },
	tables: func(plan) []table {
		return []table{{"Graceful handover at 137/107/26 s", "From TERM to the successor's first mirror write.", []measure{openShiftHandover}}}
	},
}

// openShiftHandovers lets all its fleets wait for their moments together.
func (b *bench) openShiftHandovers(ctx context.Context, of []contender) error {
	return b.withFleets(ctx, slices.Repeat(of, b.slowSamples), openShiftTimings, 1, noArgs, func(ctx context.Context, fleets []*fleet) error {
		var turn sync.Mutex
		return together(fleets, func(f *fleet) error {
			if err := f.leaveWork(ctx); err != nil {
				return err
			}
			if err := f.awaitMoment(ctx); err != nil {
				return err
			}
			if !f.contender.polls {
				turn.Lock()
				defer turn.Unlock()
			}
			h, err := f.handOver(ctx)
			if err != nil {
				return err
			}
			b.record(openShiftHandover, f.contender, h.seconds())
			return sleep(ctx, settling)
		})
	})
}
