package lifecycle

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/goroutines"
)

// maxListedNames is the largest number of names that one message lists.
const maxListedNames = 50

// A StuckError names the goroutines that were still running when the shutdown
// timed out. If one of them is a write loop, the lease was not released.
type StuckError struct {
	// Names holds all of their names, sorted, and then those of the side effects in progress.
	Names []string

	// items says what they were working on.
	items []string
}

// Error lists the names, and the items of work. A very long list is truncated.
func (e *StuckError) Error() string {
	text := "shutdown timed out waiting for " + strings.Join(truncateNames(e.Names), ", ")
	if len(e.items) > 0 {
		text += " (" + strings.Join(e.items, ", ") + ")"
	}
	return text
}

// Unwrap makes the error a [context.DeadlineExceeded].
func (e *StuckError) Unwrap() error { return context.DeadlineExceeded }

func truncateNames(names []string) []string {
	if len(names) <= maxListedNames {
		return names
	}
	return append(slices.Clone(names[:maxListedNames]), fmt.Sprintf("and %d more", len(names)-maxListedNames))
}

func (r *Runner) failStuck(names []string) {
	r.fail(&StuckError{Names: names, items: r.describeWork(names)})
	r.logShutdownOnce()
	stacks := goroutines.All()
	for _, name := range names[:min(len(names), maxListedNames)] {
		r.log(func(l klog.Logger) {
			l.Error(nil, "Goroutine is stuck", "name", name, "stack", stacks.With(nameLabel, name).String())
		})
	}
}
