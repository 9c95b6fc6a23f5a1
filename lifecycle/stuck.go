package lifecycle

import (
	"fmt"
	"runtime/pprof"
	"slices"
	"strings"

	"k8s.io/klog/v2"
)

// maxListedNames is the largest number of names that one message lists.
const maxListedNames = 50

// A StuckError names the goroutines that were still running when the shutdown
// timed out. If one of them is a write loop, the lease was not released.
type StuckError struct {
	// Names holds all of their names, sorted.
	Names []string
}

// Error lists the names. A very long list is truncated.
func (e *StuckError) Error() string {
	return "shutdown timed out waiting for " + strings.Join(truncateNames(e.Names), ", ")
}

func truncateNames(names []string) []string {
	if len(names) <= maxListedNames {
		return names
	}
	return append(slices.Clone(names[:maxListedNames]), fmt.Sprintf("and %d more", len(names)-maxListedNames))
}

func (r *Runner) failStuck(names []string) {
	r.fail(&StuckError{Names: names})
	r.logShutdownOnce()
	logStacks(r.logger(), names)
}

// logStacks logs the stack of each named goroutine. A goroutine inherits its
// parent's pprof labels, so this includes any unnamed goroutines that it started.
func logStacks(logger klog.Logger, names []string) {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder cannot fail
	_, body, _ := strings.Cut(profile.String(), "\n")
	records := strings.Split(body, "\n\n")

	for _, name := range names[:min(len(names), maxListedNames)] {
		label := fmt.Sprintf("%q:%q", nameLabel, name)
		var stacks []string
		for _, record := range records {
			if strings.Contains(record, label) {
				stacks = append(stacks, record)
			}
		}
		logger.Error(nil, "Goroutine is stuck", "name", name, "stack", strings.Join(stacks, "\n\n"))
	}
}
