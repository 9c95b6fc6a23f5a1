package main

import (
	"context"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
)

const idleWindow = 30 * time.Second

var (
	idleRequests = measure{"Idle", "a standby's Lease requests in 30 s", count}
	idleLeader   = measure{"Idle", "a leader's other requests, per connection and lease duration", count}
	idleStandby  = measure{"Idle", "a standby's other requests, per connection and lease duration", count}
)

var idleSection = section{
	name:  "idle",
	waits: (*bench).idle,
	tables: func(plan) []table {
		return []table{{
			"Idle requests",
			"The leader is healthy. A watch that is already open is not counted. Other requests are those that are not the election's, over the connections that carry a watch.",
			[]measure{idleRequests, idleLeader, idleStandby},
		}}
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
			b.record(idleLeader, f.contender, f.idleRate(f.leader, within))
			for _, r := range f.standbys {
				b.add(idleStandby, f.contender, f.idleRate(r, within))
				b.record(idleRequests, f.contender, float64(len(f.Recorder.Requests(r.Sent, proxy.Lease, within))))
			}
		}
		return nil
	})
}

// idleRate returns a replica's requests in the idle window that are not the
// election's, per connection and lease duration.
func (f *fleet) idleRate(r *replica.Replica, within proxy.Match) float64 {
	connections := map[int]bool{}
	for _, watch := range f.Recorder.Requests(r.Sent, proxy.Verb("watch")) {
		connections[watch.Connection] = true
	}
	requests := f.Recorder.Requests(r.Sent, proxy.Not(proxy.Lease), within)
	return float64(len(requests)) / float64(len(connections)) / (idleWindow.Seconds() / f.timings.LeaseDuration.Seconds())
}
