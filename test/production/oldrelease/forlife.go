package main

import (
	"context"
	"time"
	_ "unsafe" // for go:linkname

	"github.com/operator-framework/operator-lib/leader"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// operator-lib has no other way to run outside a Pod.
//
//go:linkname readNamespace github.com/operator-framework/operator-lib/leader.readNamespace
var readNamespace func() (string, error)

func leadForLife(stop context.Context, cfg *rest.Config, work func()) error {
	readNamespace = func() (string, error) { return *namespace, nil }
	c, err := client.New(cfg, client.Options{})
	if err != nil {
		return err
	}
	pollOften := func(c *leader.Config) error {
		c.MaxBackoffInterval = time.Second
		return nil
	}
	if err := leader.Become(stop, *lockName, leader.WithClient(c), pollOften); err != nil {
		return err
	}
	work()
	return nil
}
