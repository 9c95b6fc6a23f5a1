// Package check has the assertions that the tests of the lease packages share.
package check

import (
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/go-logr/logr/funcr"
	"k8s.io/klog/v2"
)

// A Log collects log lines. It is safe for concurrent use.
type Log struct {
	mu    sync.Mutex
	lines []string
}

// Into returns a context whose logger writes to l.
func (l *Log) Into(ctx context.Context) context.Context {
	return klog.NewContext(ctx, funcr.New(func(_, line string) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.lines = append(l.lines, line)
	}, funcr.Options{}))
}

// Matching returns the lines that contain text.
func (l *Log) Matching(text string) (lines []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, line := range l.lines {
		if strings.Contains(line, text) {
			lines = append(lines, line)
		}
	}
	return lines
}

// WantOnce checks that exactly one line contains text, and that the line is short.
func (l *Log) WantOnce(t *testing.T, text string) {
	t.Helper()
	if lines := l.Matching(text); len(lines) != 1 || len(lines[0]) > 2048 {
		t.Errorf("want one short line with %q, and the log is:\n%.5000s", text, strings.Join(l.Matching(""), "\n"))
	}
}

// Error checks that err contains text. An empty text means that err must be nil.
func Error(t *testing.T, err error, text string) {
	t.Helper()
	if (err == nil) != (text == "") || err != nil && !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want %q", err, text)
	}
}

// Equal checks that got equals want.
func Equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// NoError ends the test if err is not nil.
func NoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
