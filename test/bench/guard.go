package main

import (
	"context"
	"errors"
	"math/rand/v2"

	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/test/harness"
)

var (
	plainWrite   = measure{"Write", "without the guard", seconds}
	guardedWrite = measure{"Write", "with the guard", seconds}
)

var guardSection = section{
	name:  "guard",
	timed: (*bench).guardOverhead,
	tables: func(plan) []table {
		return []table{{
			"The guard's cost",
			"ConfigMap updates in random order, straight to the server, since a proxy's time would make the guard's share look smaller.",
			[]measure{plainWrite, guardedWrite},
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

	plain, plainErr := newWriter(ctx, d.Account, d.Target, "without")
	guarded, guardedErr := newWriter(ctx, elector.Guard(d.Account), d.Target, "guarded")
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
	return term.Release(ctx)
}
