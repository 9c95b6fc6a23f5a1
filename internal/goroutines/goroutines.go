// Package goroutines finds running goroutines by their pprof labels. A goroutine inherits
// the labels of the one that started it, so a label leads to all its descendants.
package goroutines

import (
	"fmt"
	"regexp"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
)

var (
	labelPattern = regexp.MustCompile(`"([\w-]+)":("(?:[^"\\]|\\.)*")`)
	framePattern = regexp.MustCompile(`(?m)^#\t0x\w+\t+(.+?)\+0x\w+\t+(.+)$`)

	// plumbing matches the functions between a program's own code and the call that it is blocked in.
	plumbing = regexp.MustCompile(`^(runtime|sync|time|net|crypto|io|context|internal|golang\.org/x|k8s\.io/(client-go|apimachinery)|` +
		`sigs\.k8s\.io/controller-runtime|github\.com/stepdown/stepdown/(lifecycle|lease|workers|ctrlruntime|internal))[./]`)
)

// A Stack stands for all goroutines that have the same labels and frames. It is one record
// of the goroutine profile in its text form, which is the only way to read labels.
type Stack string

// Stacks is a set of goroutines.
type Stacks []Stack

// All returns every goroutine. Its time grows with their number.
func All() (all Stacks) {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder cannot fail
	_, records, _ := strings.Cut(profile.String(), "\n")
	for record := range strings.SplitSeq(records, "\n\n") {
		all = append(all, Stack(record))
	}
	return all
}

// With returns the goroutines that have a label.
func (all Stacks) With(key, value string) Stacks {
	return all.containing(fmt.Sprintf("%q:%q", key, value))
}

// Having returns the goroutines that have a label, with any value.
func (all Stacks) Having(key string) Stacks { return all.containing(fmt.Sprintf("%q:", key)) }

func (all Stacks) containing(text string) Stacks {
	return slices.DeleteFunc(slices.Clone(all), func(s Stack) bool { return !strings.Contains(string(s), text) })
}

// String returns the labels and the frames of each goroutine.
func (all Stacks) String() string {
	records := make([]string, len(all))
	for i, s := range all {
		records[i] = string(s)
	}
	return strings.Join(records, "\n\n")
}

// Brief says in one line where each goroutine is: its innermost call, and then the first
// few that are the program's own.
func (all Stacks) Brief() string {
	const maxCalls = 5
	var lines []string
	for _, s := range all {
		var calls []string
		for i, f := range s.Frames() {
			if i == 0 || len(calls) < maxCalls && !plumbing.MatchString(f.Function) {
				calls = append(calls, f.Function+" ("+f.Position+")")
			}
		}
		lines = append(lines, strings.Join(calls, " in "))
	}
	return strings.Join(lines, "\n")
}

// Label returns the value of a label, or "".
func (s Stack) Label(key string) string {
	for _, label := range labelPattern.FindAllStringSubmatch(string(s), -1) {
		if label[1] == key {
			value, _ := strconv.Unquote(label[2]) // the profile has quoted it
			return value
		}
	}
	return ""
}

// A Frame is a function, and the file and line that it has reached.
type Frame struct{ Function, Position string }

// Frames returns the calls in progress, innermost first.
func (s Stack) Frames() (frames []Frame) {
	for _, frame := range framePattern.FindAllStringSubmatch(string(s), -1) {
		frames = append(frames, Frame{frame[1], frame[2]})
	}
	return frames
}
