package ctrlruntime

import (
	"context"
	"sync"

	"github.com/stepdown/stepdown/lifecycle"
)

// A nursery starts children of a goroutine, and keeps those that are asked for
// before it runs.
type nursery struct {
	mu      sync.Mutex
	parent  context.Context
	waiting []func(parent context.Context)
}

func (n *nursery) open(parent context.Context) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, start := range n.waiting {
		start(parent)
	}
	n.parent, n.waiting = parent, nil
}

// start reports false if the parent's stage is stopping.
func (n *nursery) start(name string, run func(context.Context) error) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	start := func(parent context.Context) { lifecycle.Go(parent, name, run) }
	if n.parent == nil {
		n.waiting = append(n.waiting, start)
		return true
	}
	start(n.parent)
	return n.parent.Err() == nil
}
