// Package informers runs client-go informers as the caches of a
// [lifecycle.Runner]: warm before the election, and current before the first
// write.
//
// A standby's watch can lag, so a new leader may not have seen its predecessor's
// last writes. After each win a cache is therefore held against a consistent,
// metadata-only list, and write loops start only once it matches. An object that
// was both created and deleted during the lag may still appear briefly.
//
// The informers may come from any factory, be it typed, generated, dynamic or
// metadata. Hand over each one that is used, and do not start the factory. Their
// client must be made from a config that has been through [Tap]. Each informer's
// watch error handler is replaced.
package informers

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/catchup"
	"github.com/stepdown/stepdown/lifecycle"
)

// Tap returns a copy of cfg through which a cache learns the resource, namespace
// and selectors of its informers from their own requests. While the server is
// away it retries those requests about once a second, where client-go would back
// off for up to a minute. Other requests pass untouched.
//
// The Config of a stepdown.Operator is already tapped.
func Tap(cfg *rest.Config) *rest.Config { return catchup.Tap(cfg) }

// Required returns a cache that syncs before the election and catches up after
// each win. Until it has synced the process is unready, and says why.
func Required(informers ...cache.SharedIndexInformer) lifecycle.Cache {
	return required{newGroup(informers)}
}

// Optional returns a cache that is never waited for, as for a resource that may
// not be installed. Ask HasSynced before reading it, and expect it to lag.
func Optional(informers ...cache.SharedIndexInformer) lifecycle.Cache {
	return optional{newGroup(informers)}
}

// LeaderOnly returns a cache that is first filled when this process wins. It
// saves a standby's memory, and adds a full list to the handover.
func LeaderOnly(informers ...cache.SharedIndexInformer) lifecycle.Cache {
	won := make(chan struct{})
	return leaderOnly{newGroup(informers), won, sync.OnceFunc(func() { close(won) })}
}

type required struct{ group }

func (c required) Run(ctx context.Context, report func(error)) error {
	if err := c.start(ctx); err != nil {
		return err
	}
	if err := catchup.AwaitSync(ctx, c.informers, report); err != nil {
		return err
	}
	report(nil)
	<-ctx.Done()
	return nil
}

func (c required) CatchUp(ctx context.Context) error { return catchup.All(ctx, c.informers) }

type optional struct{ group }

func (c optional) Run(ctx context.Context, report func(error)) error {
	if err := c.start(ctx); err != nil {
		return err
	}
	report(nil)
	<-ctx.Done()
	return nil
}

func (optional) CatchUp(context.Context) error { return nil }

type leaderOnly struct {
	group
	won <-chan struct{}
	win func()
}

func (c leaderOnly) Run(ctx context.Context, report func(error)) error {
	if c.err != nil {
		return c.err
	}
	report(nil)
	select {
	case <-c.won:
		return optional{c.group}.Run(ctx, report)
	case <-ctx.Done():
		return nil
	}
}

func (c leaderOnly) CatchUp(ctx context.Context) error {
	c.win()
	return catchup.All(ctx, c.informers)
}

// A group is the informers of one cache. A mistake in making it is kept for Run,
// where the runner reports it under the cache's name.
type group struct {
	informers []*catchup.Informer
	err       error
}

var errRunTwice = errors.New("the informer is run by something else: hand it to one cache only, and do not start its factory")

func newGroup(informers []cache.SharedIndexInformer) (g group) {
	for _, informer := range informers {
		if informer == nil {
			return group{err: errors.New("an informer is nil: pass the result of Informer()")}
		}
		followed, err := catchup.Follow(informer)
		if err != nil {
			return group{err: fmt.Errorf("%s: %w", followed, errRunTwice)}
		}
		g.informers = append(g.informers, followed)
	}
	return g
}

// start runs each informer as a child that is named after its kind.
func (g group) start(ctx context.Context) error {
	seen := map[string]int{}
	for _, informer := range g.informers {
		name := informer.Kind()
		if seen[name]++; seen[name] > 1 {
			name = fmt.Sprintf("%s-%d", name, seen[name])
		}
		lifecycle.Go(ctx, name, func(ctx context.Context) error {
			if informer.RunWithContext(ctx); ctx.Err() == nil {
				return errRunTwice
			}
			return nil
		})
	}
	return g.err
}
