package replica

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"time"
)

// A Line is one line of a replica's output. Only Raw and Index are set unless
// the line is JSON, as under --logging-format=json.
type Line struct {
	// Index is the line's place in the output, from zero.
	Index int
	Raw   string
	// Time is read from the wall clock by the replica.
	Time               time.Time
	Level, Logger, Msg string
	// Fields holds every key. A value that is not a string is kept as JSON.
	Fields map[string]string
}

// Is reports whether the line has this message and these keys and values.
func (l Line) Is(msg string, keysAndValues ...string) bool {
	for i := 0; i < len(keysAndValues); i += 2 {
		if l.Fields[keysAndValues[i]] != keysAndValues[i+1] {
			return false
		}
	}
	return l.Msg == msg
}

func parseLine(index int, raw []byte) Line {
	l := Line{Index: index, Raw: string(raw)}
	var values map[string]json.RawMessage
	if json.Unmarshal(raw, &values) != nil {
		return l
	}
	l.Fields = make(map[string]string, len(values))
	for key, value := range values {
		var s string
		if json.Unmarshal(value, &s) != nil {
			s = string(value)
		}
		l.Fields[key] = s
	}
	l.Time, _ = time.Parse(time.RFC3339Nano, l.Fields["time"])
	l.Level, l.Logger, l.Msg = l.Fields["level"], l.Fields["logger"], l.Fields["msg"]
	return l
}

// log receives a process's output.
type log struct {
	mu      sync.Mutex
	lines   []Line
	partial []byte
	grew    chan struct{}
}

func (l *log) append(p []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.partial = append(l.partial, p...)
	for {
		line, rest, found := bytes.Cut(l.partial, []byte("\n"))
		if !found {
			break
		}
		l.lines, l.partial = append(l.lines, parseLine(len(l.lines), line)), rest
	}
	close(l.grew)
	l.grew = make(chan struct{})
}

// finish keeps a last line that has no newline.
func (l *log) finish() {
	if len(l.partial) > 0 {
		l.append([]byte("\n"))
	}
}

func (l *log) snapshot() (lines []Line, grew <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lines[:len(l.lines):len(l.lines)], l.grew
}

// Lines returns the output so far, which must not be changed.
func (r *Replica) Lines() []Line {
	lines, _ := r.log.snapshot()
	return lines
}

// Output returns the output so far as text.
func (r *Replica) Output() string {
	var b strings.Builder
	for _, line := range r.Lines() {
		b.WriteString(line.Raw)
		b.WriteByte('\n')
	}
	return b.String()
}

// WaitLog returns the first line with this message and these keys and values,
// waiting for one if need be. It fails if the process exits without one.
func (r *Replica) WaitLog(ctx context.Context, msg string, keysAndValues ...string) (Line, error) {
	line, err := r.WaitLine(ctx, 0, func(l Line) bool { return l.Is(msg, keysAndValues...) })
	if err != nil {
		return Line{}, fmt.Errorf("%q %v: %w", msg, keysAndValues, err)
	}
	return line, nil
}

// WaitLine is WaitLog for any condition, on the lines from an index onwards.
func (r *Replica) WaitLine(ctx context.Context, from int, match func(Line) bool) (Line, error) {
	for {
		exited := r.Exited()
		lines, grew := r.log.snapshot()
		for ; from < len(lines); from++ {
			if match(lines[from]) {
				return lines[from], nil
			}
		}
		if exited {
			return Line{}, fmt.Errorf("%s exited with code %d without logging the line", r.Name, r.process.ExitCode())
		}
		select {
		case <-grew:
		case <-r.exited:
		case <-ctx.Done():
			return Line{}, fmt.Errorf("waiting for %s to log the line: %w", r.Name, context.Cause(ctx))
		}
	}
}
