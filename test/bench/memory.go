package main

import (
	"context"
	"math"
	"time"

	"github.com/stepdown/stepdown/internal/drill/replica"
)

type role string

const standby, leader role = "standby", "leader"

func residentMemory(r role, n int) measure {
	return measure{"Memory", objects(n) + ", " + string(r), memory}
}

// sampleMemory first waits until the replica is idle, which also keeps its start
// or its first pass out of the next handover.
func (b *bench) sampleMemory(ctx context.Context, c contender, r *replica.Replica, m measure) error {
	if err := awaitIdle(ctx, r); err != nil {
		return err
	}
	resident, err := r.Metric(ctx, "process_resident_memory_bytes")
	if err == nil {
		b.add(m, c, resident)
	}
	return err
}

// awaitIdle gives up after a while, because on a slow machine the scrapes alone look like work.
func awaitIdle(ctx context.Context, r *replica.Replica) error {
	for before, began := math.Inf(-1), time.Now(); ; {
		used, err := r.Metric(ctx, "process_cpu_seconds_total")
		// The scrape itself can cost one tick of 10 ms.
		if err != nil || used-before < 0.015 || time.Since(began) > 20*time.Second {
			return err
		}
		before = used
		if err := sleep(ctx, settling); err != nil {
			return err
		}
	}
}
