package catchup

import (
	"context"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/tools/cache"
)

const (
	// confineAfter is how long a [Set] lets one slow resource hold up a catch-up.
	confineAfter = time.Second
	// silentListLimit is how long it waits for a first list that sends nothing.
	silentListLimit = 5 * time.Second
)

// A Set is the informers of a cache that makes and removes them as it runs, such as
// controller-runtime's. The zero value is ready to use.
//
// Such a cache can make the reads of one resource wait, by calling
// [Informer.AwaitCurrent] before each. So a Set does not let trouble with one
// resource hold up the others.
type Set struct {
	mu      sync.Mutex
	values  context.Context
	running []*Informer
}

// Start gives the informers that run from now on the logger and the runner's values
// of ctx. The contexts that controller-runtime runs them with have neither.
func (s *Set) Start(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values = ctx
}

// Follow wraps an informer that has not been started. It is in the set while it runs.
//
// Its first list is a consistent read. It may be started by a reconciler's first
// read of its kind, which is too late for the catch-up.
func (s *Set) Follow(informer cache.SharedIndexInformer) *Informer {
	i, _ := Follow(informer) // which fails only if it has been started
	i.set, i.startsCurrent = s, true
	return i
}

// Informers returns those that are running.
func (s *Set) Informers() []*Informer {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.running)
}

// AwaitSync returns nil once each informer has synced, or has a problem that may be
// particular to its resource. Until then it passes the reasons to report.
func (s *Set) AwaitSync(ctx context.Context, report func(error)) error {
	informers := s.Informers()
	skip := func(i *Informer) bool { return i.hasOwnProblem() || i.stream.silentFor() >= silentListLimit }
	if err := awaitSync(ctx, informers, syncOptions{report: report, skip: skip}); err != nil {
		return err
	}
	return requireTapped(ctx, informers, report)
}

// CatchUp is like [All], but leaves an informer behind if the server cannot serve
// its resource, or if it is slow while another resource has caught up. Reads of that
// informer then wait until it has caught up too.
func (s *Set) CatchUp(ctx context.Context) error {
	return catchUp(ctx, s.Informers(), func(c *check) bool {
		return c.informer.hasOwnProblem() || time.Since(c.began) >= confineAfter && c.round.passedOtherThan(c.informer.resourceName())
	})
}

// The methods below do nothing on a nil Set.

func (s *Set) valuesOr(ctx context.Context) context.Context {
	if s == nil {
		return ctx
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.values == nil {
		return ctx
	}
	return s.values
}

func (s *Set) add(i *Informer) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running = append(s.running, i)
}

func (s *Set) remove(i *Informer) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running = slices.DeleteFunc(s.running, func(other *Informer) bool { return other == i })
}
