package main

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

var (
	handoverTime = measure{"Handover", "Kubernetes timings", seconds}
	// A machine that has been idle, as it is before a handover, answers more slowly.
	apiWrites = []struct {
		measure
		// inWrites is a handover's time as a multiple of that.
		inWrites measure
		pause    time.Duration
		samples  int
	}{
		{measure{"Handover", "one API write, back to back", seconds}, measure{"Handover", "the handover in writes, back to back", count}, 0, 20},
		{measure{"Handover", "one API write, ten a second", seconds}, measure{"Handover", "the handover in writes, ten a second", count}, 100 * time.Millisecond, 5},
	}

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
	timed: (*bench).handovers,
	tables: func(plan) []table {
		return []table{{
			"Graceful handover",
			"From TERM, at a random moment of the retry period, to the answer to the successor's first mirror write. Work is waiting for it. " +
				"An API write is a ConfigMap update through the same kind of proxy. Each handover is divided by the median of the writes that follow it.",
			[]measure{handoverTime, apiWrites[0].measure, apiWrites[1].measure, apiWrites[0].inWrites, apiWrites[1].inWrites},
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

// handovers gives each of stepdown's samples the machine to itself. The peers of a
// round do their waiting together.
func (b *bench) handovers(ctx context.Context) error {
	for range b.rounds {
		var turns [][]contender
		for _, c := range slices.Repeat(ours, b.perRound) {
			turns = append(turns, []contender{c})
		}
		// Nobody is to be always first after the machine has been idle.
		rand.Shuffle(len(turns), func(i, j int) { turns[i], turns[j] = turns[j], turns[i] })
		for _, turn := range append(turns, slices.Repeat(peers, b.perRound)) {
			err := b.withFleets(ctx, turn, kubernetesTimings, 1, noArgs, func(ctx context.Context, fleets []*fleet) error {
				return together(fleets, func(f *fleet) error { return b.sampleHandover(ctx, f) })
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *bench) sampleHandover(ctx context.Context, f *fleet) error {
	h, err := f.timeHandover(ctx)
	if err != nil {
		return err
	}
	b.record(handoverTime, f.contender, h.seconds())
	if f.contender.polls {
		return nil
	}

	moments := h.moments()
	for i, step := range handoverSteps {
		b.add(step, f.contender, moments[i+1].Sub(moments[i]).Seconds())
	}
	requests := f.Recorder.Requests(proxy.After(h.signalled), proxy.Answered, proxy.Not(proxy.Verb("watch")))
	b.add(outsideServer, f.contender, timeWithout(requests, h.signalled, h.write.Answered).Seconds())
	return b.sampleWrites(ctx, f, h)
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

func (b *bench) sampleWrites(ctx context.Context, f *fleet, h handover) error {
	p, err := proxy.Start("writer", f.Account, &proxy.Recorder{})
	if err != nil {
		return err
	}
	defer p.Close()
	w, err := newWriter(ctx, p.Config(), f.Target, "baseline")
	if err != nil {
		return err
	}
	if err := sleep(ctx, settling); err != nil {
		return err
	}
	for _, series := range apiWrites {
		var writes Sample
		for range series.samples {
			if err := sleep(ctx, series.pause); err != nil {
				return err
			}
			took, err := w.write(ctx)
			if err != nil {
				return err
			}
			writes = append(writes, took.Seconds())
		}
		b.add(series.measure, f.contender, writes...)
		b.add(series.inWrites, f.contender, h.seconds()/writes.Median())
	}
	return nil
}
