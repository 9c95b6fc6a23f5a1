package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/stepdown/stepdown/test/harness"
)

// An activity is what goes on in the cached resource during a handover.
type activity struct {
	name   string
	churns bool
}

var (
	quiet      = activity{"quiet", false}
	changing   = activity{"changing", true}
	activities = []activity{quiet, changing}
)

func objects(n int) string {
	if n == 1 {
		return "1 object"
	}
	return number(float64(n)) + " objects"
}

func (a activity) handover(n int) measure {
	return measure{"Handover", objects(n) + ", " + a.name, seconds}
}

var growthSection = section{
	name:      "growth",
	timed:     (*bench).growth,
	ownServer: true,
	tables: func(p plan) []table {
		handovers := table{title: "Handover against cached objects", note: "The objects are sources with 256 bytes of data. " +
			"Only one has a copy, so the time is not that of a long queue. In a changing resource it is edited up to ten times a second."}
		catchUps := table{title: "Catch-up", note: "By the successor's log. The list is a consistent, metadata-only read of the sources and the copies at once, " +
			"through the same kind of proxy, and is not decoded."}
		sizes := table{title: "Resident memory", note: "A standby with its caches synced, and the same process once it leads and is idle again."}
		for _, s := range p.sizes {
			handovers.rows = append(handovers.rows, quiet.handover(s.objects), changing.handover(s.objects))
			catchUps.rows = append(catchUps.rows, catchUp(quiet, s.objects), catchUp(changing, s.objects), metadataList(s.objects))
			sizes.rows = append(sizes.rows, residentMemory(standby, s.objects), residentMemory(leader, s.objects))
		}
		ratios := table{title: "Handover against one metadata list", note: "The median of the one, divided by the median of the other."}
		for _, s := range p.sizes {
			ratios.rows = append(ratios.rows, quiet.inLists(s.objects), changing.inLists(s.objects))
		}
		return []table{handovers, catchUps, ratios, sizes}
	},
}

// growth has the contenders take turns in one deployment, because creating the
// objects takes longer than anything else.
func (b *bench) growth(ctx context.Context) (err error) {
	d, err := harness.NewDeployment(ctx, b.cp, harness.DeploymentOptions{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()

	have := 1 // the source that is mirrored
	for _, s := range b.sizes {
		if err := b.populate(ctx, d, have, s.objects); err != nil {
			return err
		}
		have = s.objects
		for _, c := range contenders {
			if err := b.takeTurn(ctx, &fleet{Deployment: d, contender: c, timings: kubernetesTimings}, s); err != nil {
				return fmt.Errorf("%s with %s: %w", c.name, objects(s.objects), err)
			}
		}
		b.compareWithList(s.objects)
	}
	return nil
}

func (b *bench) takeTurn(ctx context.Context, f *fleet, s size) error {
	ctx, cancel := context.WithTimeout(ctx, 2*fleetTimeout)
	defer cancel()
	if err := f.elect(ctx); err != nil {
		return err
	}
	for n := range max(s.quiet, s.changing) {
		for _, a := range activities {
			if n >= b.samplesOf(f.contender, a, s) {
				continue
			}
			if err := b.sampleGrowth(ctx, f, a, s.objects); err != nil {
				return err
			}
		}
		if !f.contender.polls && n < s.quiet {
			if err := b.sampleList(ctx, f, s.objects); err != nil {
				return err
			}
		}
	}
	return f.retire(ctx)
}

func (p plan) samplesOf(c contender, a activity, s size) int {
	samples := s.quiet
	if a.churns {
		samples = s.changing
	}
	if c.polls {
		return min(samples, p.peerSamples)
	}
	return samples
}

func (b *bench) sampleGrowth(ctx context.Context, f *fleet, a activity, n int) error {
	if err := f.fill(ctx, 1); err != nil {
		return err
	}
	successor := f.standbys[0]
	if err := b.sampleMemory(ctx, f.contender, successor, residentMemory(standby, n)); err != nil {
		return err
	}

	stopChurn := func() {}
	if a.churns {
		stopChurn = f.Churn(ctx, churnPeriod)
	}
	h, err := f.timeHandover(ctx)
	stopChurn()
	if err != nil {
		return err
	}
	b.record(a.handover(n), f.contender, h.seconds())

	if !f.contender.polls {
		took, err := catchUpTime(ctx, successor)
		if err != nil {
			return err
		}
		b.record(catchUp(a, n), f.contender, took.Seconds())
	}
	return b.sampleMemory(ctx, f.contender, successor, residentMemory(leader, n))
}
