package main

import (
	"context"
	"time"

	"k8s.io/klog/v2"
)

// misbehave is --drain-delay, and is not for copying. It goes on mirroring after
// being asked to stop, and even after the Lease is lost, so that the guard and
// the shutdown timeout can be seen at work.
func (m *mirrorLoop) misbehave() error {
	ctx := context.Background()
	if err := m.begin(ctx); err != nil {
		return err
	}
	q := m.queue.Load()
	time.AfterFunc(m.drainDelay, q.ShutDown)
	for {
		key, shutDown := q.Get()
		if shutDown {
			return nil
		}
		if err := m.sync(ctx, key); err != nil {
			klog.Background().WithName("mirror").Info("Mirroring failed during the drain delay", "item", key, "err", err)
			q.AddRateLimited(key)
		}
		q.Done(key)
	}
}
