package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

const (
	churnPeriod = 100 * time.Millisecond
	// faultsAtOnce keeps the churn within what two cores can serve.
	faultsAtOnce = 14
)

func staleSent(f fault) measure     { return measure{"Stale writes", f.name, count} }
func staleAccepted(f fault) measure { return measure{"Stale writes accepted", f.name, count} }
func staleFor(f fault) measure      { return measure{"Stale writes last", f.name, seconds} }

var releasedUnderLoop = measure{"Hung loop", "the Lease is released while the loop runs", yesOrNo}

var faultSection = section{
	name:  "faults",
	waits: (*bench).staleWrites,
	tables: func(plan) []table {
		return []table{{
			"Stale writes",
			"The source changes up to ten times a second. A mirror write is stale if it reaches the server from the old leader once another holds the Lease, " +
				"or from the new leader with older data than the old one wrote. Loops honour their contexts, except in the last row. " +
				"A Lease that is given away by hand cannot stop a write that is sent before the news arrives.",
			rowsFor(faults, staleSent),
		}, {
			"Stale writes that the server accepted",
			"The mirror job's updates carry a resourceVersion, so the server refuses many. It would not refuse a patch.",
			rowsFor(faults, staleAccepted),
		}, {
			"How long stale writes go on", "From the change of holder to the last stale write.", rowsFor(faults, staleFor),
		}, {
			"A hung loop at the shutdown timeout", "The timeout is 3 s.", []measure{releasedUnderLoop},
		}}
	},
}

func (b *bench) staleWrites(ctx context.Context) error {
	slots := make(chan struct{}, faultsAtOnce)
	return together(slices.Repeat(faults, b.faultRounds), func(trouble fault) error {
		return together(contenders, func(c contender) error {
			slots <- struct{}{}
			defer func() { <-slots }()
			args := func(contender) []string { return trouble.args }
			err := b.withFleets(ctx, []contender{c}, kubernetesTimings, 1, args, func(ctx context.Context, fleets []*fleet) error {
				return b.suffer(ctx, fleets[0], trouble)
			})
			if err != nil {
				return fmt.Errorf("%s, %s: %w", c.name, trouble.name, err)
			}
			return nil
		})
	})
}

func (b *bench) suffer(ctx context.Context, f *fleet, trouble fault) error {
	defer f.Churn(ctx, churnPeriod)()
	if err := f.awaitMoment(ctx); err != nil {
		return err
	}
	if err := trouble.inflict(ctx, f); err != nil {
		return err
	}

	stale, deposed := findStale(f.Recorder.Requests(proxy.Write), f.leader.Name, f.Copy)
	var accepted, lasted float64
	for _, write := range stale {
		accepted, lasted = accepted+oneIf(proxy.Succeeded(write)), max(lasted, write.Reached.Sub(deposed).Seconds())
	}
	b.record(staleSent(trouble), f.contender, float64(len(stale)))
	b.add(staleAccepted(trouble), f.contender, accepted)
	b.add(staleFor(trouble), f.contender, lasted)
	if trouble.name == hungLoop.name {
		b.add(releasedUnderLoop, f.contender, oneIf(len(f.Recorder.Requests(f.leader.Sent, proxy.Release, proxy.Succeeded)) > 0))
	}
	return nil
}

// findStale returns the stale mirror writes, and when the first leader was deposed.
func findStale(writes []proxy.Request, leader string, mirrors proxy.Match) (stale []proxy.Request, deposed time.Time) {
	i := slices.IndexFunc(writes, func(r proxy.Request) bool { return r.Client != leader && r.Stored.Holder() != "" })
	if i < 0 {
		return nil, deposed
	}
	deposed = writes[i].Answered

	inherited := 0
	for _, w := range writes {
		if mirrors(w) && w.Client == leader && proxy.Succeeded(w) && w.Reached.Before(deposed) {
			inherited = max(inherited, harness.Version(w.Sent))
		}
	}
	for _, w := range writes {
		if mirrors(w) && w.Reached.After(deposed) && (w.Client == leader || harness.Version(w.Sent) < inherited) {
			stale = append(stale, w)
		}
	}
	return stale, deposed
}
