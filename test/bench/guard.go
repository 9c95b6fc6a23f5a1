package main

import (
	"context"
	"errors"
	"math/rand/v2"

	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/test/harness"
)

var (
	plainWrite   = measure{"Write", "a write without the guard", seconds}
	guardedWrite = measure{"Write", "a write with the guard", seconds}
	guardShare   = measure{"Write", "added by the guard, in percent", quotient}
)

var guardSection = section{
	name: "guard",
	timed: func(b *bench, ctx context.Context) error {
		errs := []error{b.guardOverhead(ctx)}
		for _, n := range bystanderCounts {
			errs = append(errs, b.searchStrays(ctx, n))
		}
		return errors.Join(errs...)
	},
	tables: func(plan) []table {
		return []table{{
			"The cost of the guard, and of the search for stray goroutines",
			"The writes are ConfigMap updates in random order, with no proxy. The search is the time between the last write loop's return and the release.",
			append([]measure{plainWrite, guardedWrite, guardShare}, rowsFor(bystanderCounts, straySearch)...),
		}}
	},
}

func (b *bench) guardOverhead(ctx context.Context) (err error) {
	d, err := harness.NewDeployment(ctx, b.cp, harness.DeploymentOptions{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()
	elector, err := lease.New(d.Account, lease.Options{Namespace: d.Namespace, Name: harness.LeaseName, Profile: lease.Kubernetes})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, elector.Close(ctx)) }()
	term, err := elector.Campaign(ctx)
	if err != nil {
		return err
	}
	term.Open()

	plain, plainErr := newWriter(ctx, d.Account, d.Target)
	guarded, guardedErr := newWriter(ctx, elector.Guard(d.Account), d.Target)
	if err := errors.Join(plainErr, guardedErr); err != nil {
		return err
	}
	writers, measures := []*writer{plain, guarded}, []measure{plainWrite, guardedWrite}
	for range b.guardedWrites {
		for _, i := range rand.Perm(len(writers)) {
			took, err := writers[i].write(ctx)
			if err != nil {
				return err
			}
			b.add(measures[i], stepdown, took.Seconds())
		}
	}
	b.record(guardShare, stepdown, 100*(b.sample(guardedWrite, stepdown).Median()/b.sample(plainWrite, stepdown).Median()-1))
	return term.Release(ctx)
}
