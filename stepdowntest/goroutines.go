package stepdowntest

import (
	"fmt"
	"regexp"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"

	"github.com/stepdown/stepdown/internal/names"
)

// A goroutine inherits the pprof labels of the one that started it. So testLabel marks
// every goroutine of one test, and the Runner's labels say which loop each came from.
const testLabel = "stepdowntest"

var (
	labelPattern = regexp.MustCompile(`"(\w+)":("(?:[^"\\]|\\.)*")`)
	framePattern = regexp.MustCompile(`(?m)^#\t0x\w+\t+(.+?)\+0x\w+\t+(.+)$`)
	// ownFrame matches the functions that run a test or a loop, which tell a user nothing.
	ownFrame = regexp.MustCompile(`^(testing[./]|internal/synctest\.|runtime/pprof\.|github\.com/stepdown/stepdown/(lifecycle|stepdowntest)\.)`)
)

// A goroutine stands for all those that have the same name and stack.
type goroutine struct {
	// name and role are empty unless it is a loop, or a loop started it.
	name  string
	role  names.Role
	stack string
}

type goroutines []goroutine

// goroutinesOf returns the goroutines of a test, sorted by name.
func goroutinesOf(id string) (found goroutines) {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder cannot fail
	for record := range strings.SplitSeq(profile.String(), "\n\n") {
		labels := map[string]string{}
		for _, label := range labelPattern.FindAllStringSubmatch(record, -1) {
			labels[label[1]], _ = strconv.Unquote(label[2])
		}
		if labels[testLabel] != id {
			continue
		}
		g := goroutine{name: labels[names.GoroutineLabel], role: names.Role(labels[names.RoleLabel])}
		for _, frame := range framePattern.FindAllStringSubmatch(record, -1) {
			if !ownFrame.MatchString(frame[1]) {
				g.stack += "\n    " + frame[1] + "\n        " + frame[2]
			}
		}
		if g.stack != "" {
			found = append(found, g)
		}
	}
	slices.SortStableFunc(found, func(a, b goroutine) int { return strings.Compare(a.name, b.name) })
	return found
}

func (all goroutines) filter(keep func(goroutine) bool) goroutines {
	return slices.DeleteFunc(all, func(g goroutine) bool { return !keep(g) })
}

func (all goroutines) names() (names []string) {
	for _, g := range all {
		names = append(names, g.name)
	}
	return slices.Compact(names)
}

// String puts each goroutine on a new line, with its stack.
func (all goroutines) String() string {
	var text strings.Builder
	for _, g := range all {
		if g.name == "" {
			text.WriteString("\nin the test:" + g.stack)
		} else {
			fmt.Fprintf(&text, "\nin %q:%s", g.name, g.stack)
		}
	}
	return text.String()
}
