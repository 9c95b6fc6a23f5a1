package lifecycle

import (
	"fmt"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"time"
)

// A stackDump holds the stacks of all goroutines, with their pprof labels.
type stackDump []string

func dumpStacks() stackDump {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder cannot fail
	_, records, _ := strings.Cut(profile.String(), "\n")
	return strings.Split(records, "\n\n")
}

// withLabels returns the stacks that have all of the labels, which are given as
// keys and values. A goroutine inherits its parent's labels, so the result
// includes any unnamed goroutines that a labelled one has started.
func (d stackDump) withLabels(pairs ...string) string {
	matches := slices.Clone(d)
	for pair := range slices.Chunk(pairs, 2) {
		label := fmt.Sprintf("%q:%q", pair[0], pair[1])
		matches = slices.DeleteFunc(matches, func(record string) bool { return !strings.Contains(record, label) })
	}
	return strings.Join(matches, "\n\n")
}

// anyIn reports whether a goroutine whose name begins with prefix has all of the
// functions on its stack.
func (d stackDump) anyIn(prefix string, functions ...string) bool {
	label := strings.TrimSuffix(fmt.Sprintf("%q:%q", nameLabel, prefix), `"`)
	return slices.ContainsFunc(d, func(record string) bool {
		return strings.Contains(record, label) && !slices.ContainsFunc(functions, func(f string) bool { return !strings.Contains(record, f) })
	})
}

// ownDump makes sure that only one goroutine at a time is taking a dump in callerIsIn.
var ownDump sync.Mutex

// callerIsIn reports whether the name of the calling goroutine begins with prefix. Go
// lets a goroutine see its own labels only in a dump, so this is slow.
func callerIsIn(prefix string) bool {
	ownDump.Lock()
	defer ownDump.Unlock()
	return dumpStacks().anyIn(prefix, "lifecycle.callerIsIn", "lifecycle.dumpStacks")
}

// A stackCache shares one dump among work items that get stuck together. A dump
// visits every goroutine, so one for each of a thousand workers would be costly.
type stackCache struct {
	mu    sync.Mutex
	dump  stackDump
	taken time.Time
}

// since returns a dump that was taken after t, and at most a second ago.
func (c *stackCache) since(t time.Time) stackDump {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.taken.After(t) || time.Since(c.taken) > time.Second {
		c.taken = time.Now()
		c.dump = dumpStacks()
	}
	return c.dump
}
