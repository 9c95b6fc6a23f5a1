package main

import (
	"context"
	"time"

	"github.com/stepdown/stepdown/internal/proxy"
)

const idleWindow = 30 * time.Second

var idleRequests = measure{"Idle", "a standby's Lease requests in 30 s", count}

var idleSection = section{
	name:  "idle",
	waits: (*bench).idle,
	tables: func(plan) []table {
		return []table{{"Idle Lease requests", "The leader is healthy. A watch that is already open is not counted.", []measure{idleRequests}}}
	},
}

func (b *bench) idle(ctx context.Context) error {
	const standbys = 3
	return b.withFleets(ctx, contenders, kubernetesTimings, standbys, noArgs, func(ctx context.Context, fleets []*fleet) error {
		from := time.Now().Add(kubernetesTimings.RetryPeriod)
		until := from.Add(idleWindow)
		if err := sleep(ctx, time.Until(until)); err != nil {
			return err
		}
		within := func(r proxy.Request) bool { return r.Arrived.After(from) && r.Arrived.Before(until) }
		for _, f := range fleets {
			for _, r := range f.standbys {
				b.record(idleRequests, f.contender, float64(len(f.Recorder.Requests(r.Sent, proxy.Lease, within))))
			}
		}
		return nil
	})
}
