package lifecycle

import (
	"fmt"
	"runtime/pprof"
	"slices"
	"strings"

	"k8s.io/klog/v2"
)

// maxListed bounds how many names a message spells out.
const maxListed = 50

// A StuckError names the goroutines that were still running when the shutdown
// ran out of time. If one is a write loop, the lease was not released.
type StuckError struct {
	// Names is sorted and complete.
	Names []string
}

// Error lists the names, or the first of very many.
func (e *StuckError) Error() string {
	return "shutdown timed out waiting for " + strings.Join(abridge(e.Names), ", ")
}

func abridge(names []string) []string {
	if len(names) <= maxListed {
		return names
	}
	return append(slices.Clone(names[:maxListed]), fmt.Sprintf("and %d more", len(names)-maxListed))
}

func (r *Runner) failStuck(names []string) {
	r.fail(&StuckError{Names: names})
	r.announceStop()
	logStacks(r.logger(), names)
}

// logStacks logs where each named goroutine is. Labels are inherited, so the
// stacks of unnamed goroutines that it started come with it.
func logStacks(logger klog.Logger, names []string) {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder cannot fail
	_, body, _ := strings.Cut(profile.String(), "\n")
	records := strings.Split(body, "\n\n")

	for _, name := range names[:min(len(names), maxListed)] {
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
