package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// loadPeriod is the pause between two edits of the source, for a steady load.
const loadPeriod = 2 * time.Millisecond

// A writeSeries is API writes to compare a handover with. A machine that has been idle, as
// it is before a handover, answers more slowly.
type writeSeries struct {
	pace    string
	pause   time.Duration
	samples int
}

func (s writeSeries) write() measure { return measure{"Handover", "one API write, " + s.pace, seconds} }

// inWrites is a handover's time as a multiple of one write's.
func (s writeSeries) inWrites() measure {
	return measure{"Handover", "the handover in writes, " + s.pace, count}
}

var (
	backToBack = writeSeries{"back to back", 0, 20}
	tenASecond = writeSeries{"ten a second", 100 * time.Millisecond, 3}

	handoverTime   = measure{"Handover", "idle", seconds}
	loadedHandover = measure{"Handover", "under load", seconds}

	// handoverSteps lie between the moments of [handover.moments].
	handoverSteps = []measure{
		{"Step", "loops stop, final status is written", seconds},
		{"Step", "release", seconds},
		{"Step", "the standby notices", seconds},
		{"Step", "acquire", seconds},
		{"Step", "catch-up, loops start", seconds},
		{"Step", "first write", seconds},
	}
	outsideServer = measure{"Step", "of all that, with no request at the server", seconds}
)

var handoverSection = section{
	name:  "handover",
	waits: (*bench).polledHandovers,
	timed: (*bench).handovers,
	tables: func(plan) []table {
		return []table{{
			"Graceful handover",
			"From TERM, at a random moment, to the successor's first write. Under load, the source changes as fast as one client can write it, so short reconciles keep running.",
			[]measure{handoverTime, loadedHandover},
		}, {
			"A handover beside one API write",
			"That is a ConfigMap update through the same kind of proxy. Each idle handover is divided by the median of the writes that follow it.",
			[]measure{backToBack.write(), tenASecond.write(), backToBack.inWrites(), tenASecond.inWrites()},
		}, {
			"Where a handover's time goes",
			"As the proxies saw it. The adapter's reconciler writes no status. A standby can hear of the release before its sender does, which makes that step negative.",
			append(slices.Clone(handoverSteps), outsideServer),
		}}
	},
}

func (h handover) moments() []time.Time {
	return []time.Time{h.signalled, h.release.Arrived, h.release.Answered, h.acquire.Arrived, h.acquire.Answered, h.write.Arrived, h.write.Answered}
}

// polledHandovers lets the peers of a round do their waiting together.
func (b *bench) polledHandovers(ctx context.Context) error {
	for range b.rounds {
		of := append(slices.Repeat(peers, b.perRound), defaultManager)
		err := b.withFleets(ctx, of, kubernetesTimings, 1, noArgs, func(ctx context.Context, fleets []*fleet) error {
			return together(fleets, func(f *fleet) error {
				h, err := f.timeHandover(ctx)
				if err == nil {
					b.record(handoverTime, f.contender, h.seconds())
				}
				return err
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// handovers has our contenders take turns, so that all meet the same changes in the machine's speed.
func (b *bench) handovers(ctx context.Context) error {
	for range b.rounds {
		err := b.withFleets(ctx, slices.Concat(ours, b.released), kubernetesTimings, 0, noArgs, func(ctx context.Context, fleets []*fleet) error {
			for _, sample := range slices.Repeat([]func(context.Context, *fleet) error{b.sampleHandover, b.sampleUnderLoad}, b.perRound) {
				if err := inTurns(ctx, fleets, func(f *fleet) error { return sample(ctx, f) }); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) sampleUnderLoad(ctx context.Context, f *fleet) error {
	defer f.Churn(ctx, loadPeriod)()
	if err := awaitTurn(ctx); err != nil {
		return err
	}
	h, err := f.handOver(ctx)
	if err == nil {
		b.record(loadedHandover, f.contender, h.seconds())
	}
	return err
}

func (b *bench) sampleHandover(ctx context.Context, f *fleet) error {
	h, err := f.timeTurn(ctx)
	if err != nil {
		return err
	}
	b.record(handoverTime, f.contender, h.seconds())
	if h.release.Arrived.IsZero() {
		return fmt.Errorf("%s did not release the Lease, although it was idle", f.contender.name)
	}

	moments := h.moments()
	for i, step := range handoverSteps {
		b.add(step, f.contender, moments[i+1].Sub(moments[i]).Seconds())
	}
	requests := f.Recorder.Requests(proxy.After(h.signalled), proxy.Answered, proxy.Not(proxy.Verb("watch")))
	b.add(outsideServer, f.contender, timeWithout(requests, h.signalled, h.write.Answered).Seconds())

	for _, series := range []writeSeries{tenASecond, backToBack} {
		writes, err := f.timeWrites(ctx, series)
		if err != nil {
			return err
		}
		b.add(series.write(), f.contender, writes...)
		b.add(series.inWrites(), f.contender, h.seconds()/writes.Median())
	}
	return nil
}

// timeWithout adds up the periods between from and until in which none of the requests
// was at the server. They must be in the order of their arrival.
func timeWithout(requests []proxy.Request, from, until time.Time) (idle time.Duration) {
	for _, r := range requests {
		if r.Arrived.After(until) {
			break
		}
		idle += max(0, r.Arrived.Sub(from))
		if r.Answered.After(from) {
			from = r.Answered
		}
	}
	return idle + max(0, until.Sub(from))
}

func (f *fleet) timeWrites(ctx context.Context, series writeSeries) (writes Sample, _ error) {
	p, err := proxy.Start("writer", f.Account, &proxy.Recorder{})
	if err != nil {
		return nil, err
	}
	defer p.Close()
	w, err := newWriter(ctx, p.Config(), f.Target)
	if err != nil {
		return nil, err
	}
	for range series.samples {
		if err := sleep(ctx, series.pause); err != nil {
			return nil, err
		}
		took, err := w.write(ctx)
		if err != nil {
			return nil, err
		}
		writes = append(writes, took.Seconds())
	}
	return writes, nil
}
