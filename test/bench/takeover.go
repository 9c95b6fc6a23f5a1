package main

import (
	"context"
	"slices"
	"syscall"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

var takeoverTime = measure{"Takeover", "beyond the lease duration", seconds}

var takeoverSection = section{
	name:  "takeover",
	waits: func(b *bench, ctx context.Context) error { return b.takeovers(ctx, peers) },
	timed: func(b *bench, ctx context.Context) error { return b.takeovers(ctx, ours) },
	tables: func(plan) []table {
		return []table{{
			"Takeover after KILL",
			"From the dead leader's last renewal to the successor's first mirror write, less the lease duration.",
			[]measure{takeoverTime},
		}}
	},
}

func (b *bench) takeovers(ctx context.Context, of []contender) error {
	return b.withFleets(ctx, slices.Repeat(of, b.slowSamples), kubernetesTimings, 1, noArgs, func(ctx context.Context, fleets []*fleet) error {
		// Each leader dies just after a renewal, and one after the other, so that no
		// two takeovers coincide.
		for _, f := range fleets {
			if err := f.leaveWork(ctx); err != nil {
				return err
			}
			if _, err := f.leader.Await(ctx, time.Now().Add(settling/4), proxy.Claim, proxy.Succeeded); err != nil {
				return err
			}
			if err := f.leader.Signal(syscall.SIGKILL); err != nil {
				return err
			}
		}
		return together(fleets, func(f *fleet) error {
			_, write, err := f.succession(ctx, f.joined)
			if err != nil {
				return err
			}
			renewals := f.Recorder.Requests(f.leader.Sent, proxy.Claim, proxy.Succeeded)
			expiry := renewals[len(renewals)-1].Reached.Add(f.timings.LeaseDuration)
			b.record(takeoverTime, f.contender, write.Answered.Sub(expiry).Seconds())
			return nil
		})
	})
}
