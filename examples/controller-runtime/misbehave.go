package main

import (
	"context"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
)

// withDrainDelay is --drain-delay, and is not for copying. Its controllers go on
// after being asked to stop, and even after the Lease is lost, so that the guard
// and the shutdown timeout can be seen at work.
func withDrainDelay(mgr manager.Manager, delay time.Duration) manager.Manager {
	if delay <= 0 {
		return mgr
	}
	return slowManager{mgr, delay}
}

type slowManager struct {
	manager.Manager
	delay time.Duration
}

func (m slowManager) Add(runnable manager.Runnable) error {
	if c, ok := runnable.(warmController); ok {
		runnable = &slowController{c, "mirror", m.delay}
	}
	return m.Manager.Add(runnable)
}

type warmController interface {
	controller.Controller
	Warmup(context.Context) error
}

// A slowController does not embed its controller. If it did, the adapter would recognise
// that, and keep it from taking new items after a stop.
type slowController struct {
	inner warmController
	Name  string
	delay time.Duration
}

func (c *slowController) Start(ctx context.Context) error  { return c.inner.Start(c.late(ctx)) }
func (c *slowController) Warmup(ctx context.Context) error { return c.inner.Warmup(c.late(ctx)) }

// late returns a context that ends c.delay after ctx does, and has none of its values.
func (c *slowController) late(ctx context.Context) context.Context {
	late, cancel := context.WithCancelCause(context.Background())
	// The cause tells the guard that this is a shutdown, and not a caller giving up.
	context.AfterFunc(ctx, func() { time.AfterFunc(c.delay, func() { cancel(context.Cause(ctx)) }) })
	return late
}
