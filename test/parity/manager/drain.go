package main

import (
	"context"

	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stepdown/stepdown/test/bench/peer"
)

// A slowManager tells its controllers to stop only after --drain-delay.
type slowManager struct {
	manager.Manager
	opts peer.Options
}

func (m slowManager) Add(runnable manager.Runnable) error {
	if c, ok := runnable.(warmController); ok && m.opts.DrainDelay > 0 {
		runnable = slowController{c, m.opts}
	}
	return m.Manager.Add(runnable)
}

type warmController interface {
	controller.Controller
	Warmup(context.Context) error
}

type slowController struct {
	warmController
	opts peer.Options
}

func (c slowController) Start(ctx context.Context) error {
	return c.warmController.Start(c.opts.Late(ctx))
}

func (c slowController) Warmup(ctx context.Context) error {
	return c.warmController.Warmup(c.opts.Late(ctx))
}
