package scope

import (
	"cmp"
	"context"
	"slices"
	"sync"
)

// A CacheProblem is the reason why a cache cannot keep one resource up to date.
type CacheProblem struct {
	Resource string

	// Reason is one of a few fixed words, such as Forbidden or NotFound. It
	// becomes a metric label.
	Reason string

	Err error
}

// CacheProblems holds the problems that have been reported and not cleared. The
// zero value is ready to use.
type CacheProblems struct {
	mu       sync.Mutex
	problems []*CacheProblem
}

// ReportCache shows problem in the Runner's status until clear is called, which
// may happen more than once. Several informers may report the same resource.
// Outside a Runner, ReportCache does nothing.
func ReportCache(ctx context.Context, problem CacheProblem) (clear func()) { //nolint:revive // the builtin is not needed here
	c := From(ctx).CacheProblems()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.problems = append(c.problems, &problem)
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.problems = slices.DeleteFunc(c.problems, func(p *CacheProblem) bool { return p == &problem })
	}
}

// List returns the current problems, sorted by resource and reason.
func (c *CacheProblems) List() []CacheProblem {
	c.mu.Lock()
	defer c.mu.Unlock()
	var list []CacheProblem
	for _, problem := range c.problems {
		list = append(list, *problem)
	}
	slices.SortStableFunc(list, func(a, b CacheProblem) int {
		return cmp.Or(cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.Reason, b.Reason))
	})
	return list
}
