package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

var releaseOptions = []bool{false, true}

func cutOffHandover(releaseOnCancel bool) measure {
	return measure{"Cut off", fmt.Sprintf("`LeaderElectionReleaseOnCancel: %t`", releaseOnCancel), seconds}
}

var cutOffSection = section{
	name: "cutoff",
	waits: func(b *bench, ctx context.Context) error {
		return together(releaseOptions, func(release bool) error {
			return together(managers, func(c contender) error { return b.cutOffs(ctx, c, release) })
		})
	},
	tables: func(plan) []table {
		return []table{{
			"Handover with work that has to be cut off",
			"One program on both managers, with the same options. At TERM a reconcile waits for a read that is never answered. " +
				"The adapter gives it a grace before it cancels it, and the stock manager gives it none.",
			rowsFor(releaseOptions, cutOffHandover),
		}}
	},
}

func (b *bench) cutOffs(ctx context.Context, column contender, release bool) error {
	c := contender{
		name: column.name, program: harness.StockManager, polls: column.polls,
		flags: fmt.Sprintf("--adapter=%t --release-on-cancel=%t", column == adapter, release),
	}
	return b.withFleets(ctx, slices.Repeat([]contender{c}, b.slowSamples), kubernetesTimings, 1, noArgs, func(ctx context.Context, fleets []*fleet) error {
		return together(fleets, func(f *fleet) error {
			if err := f.awaitMoment(ctx); err != nil {
				return err
			}
			// The reconciler asks the server for a copy that is not in its cache.
			const source = "unfinished"
			f.leader.Proxy.Inject(proxy.Stall(), proxy.Verb("get"), proxy.Object(f.Target, source))
			if _, err := f.Edit(ctx, source); err != nil {
				return err
			}
			if _, err := f.leader.Await(ctx, f.joined, proxy.Faulted); err != nil {
				return err
			}
			h, err := f.handOver(ctx)
			if err == nil {
				b.record(cutOffHandover(release), column, h.seconds())
			}
			return err
		})
	})
}
