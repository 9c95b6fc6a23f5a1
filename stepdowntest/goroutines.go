package stepdowntest

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	dump "github.com/stepdown/stepdown/internal/goroutines"
	"github.com/stepdown/stepdown/internal/names"
)

// A goroutine inherits the pprof labels of the one that started it. So testLabel marks
// every goroutine of one test, and the Runner's labels say which loop each came from.
const testLabel = "stepdowntest"

// ownFrame matches the functions that run a test or a loop, which tell a user nothing.
var ownFrame = regexp.MustCompile(`^(testing[./]|internal/synctest\.|runtime/pprof\.|github\.com/stepdown/stepdown/(lifecycle|stepdowntest)\.)`)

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
	for _, stack := range dump.All().With(testLabel, id) {
		g := goroutine{name: stack.Label(names.GoroutineLabel), role: names.Role(stack.Label(names.RoleLabel))}
		for _, frame := range stack.Frames() {
			if !ownFrame.MatchString(frame.Function) {
				g.stack += "\n    " + frame.Function + "\n        " + frame.Position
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
