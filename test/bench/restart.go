package main

import (
	"context"
	"os"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

var restartTime = measure{"Restart in place", "start to first write", seconds}

var restartSection = section{
	name: "restart",
	waits: func(b *bench, ctx context.Context) error {
		return together(slices.Repeat(peers, b.slowSamples), func(c contender) error { return b.restart(ctx, c) })
	},
	timed: func(b *bench, ctx context.Context) error {
		for _, c := range slices.Repeat(ours, b.slowSamples) {
			if err := b.restart(ctx, c); err != nil {
				return err
			}
		}
		return nil
	},
	tables: func(plan) []table {
		return []table{{
			"Restart in place",
			"The only replica is killed, and started again with the same state directory, for which the peers have no use.",
			[]measure{restartTime},
		}}
	},
}

func (b *bench) restart(ctx context.Context, c contender) error {
	stateDir, err := os.MkdirTemp("", "stepdown-state-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(stateDir)
	args := func(contender) []string { return []string{"--leader-elect-state-dir=" + stateDir} }

	return b.withFleets(ctx, []contender{c}, kubernetesTimings, 0, args, func(ctx context.Context, fleets []*fleet) error {
		f := fleets[0]
		f.leader.Crash()
		if _, err := f.Edit(ctx, harness.Source); err != nil {
			return err
		}
		r, started, err := f.start(ctx)
		if err != nil {
			return err
		}
		write, err := r.Await(ctx, time.Time{}, f.Copy, proxy.Succeeded)
		if err == nil {
			b.record(restartTime, c, write.Answered.Sub(started).Seconds())
		}
		return err
	})
}
