package main

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// wantTidy gives the demo a directory for its files, which it must leave empty.
func wantTidy(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	t.Cleanup(func() {
		if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
			t.Errorf("the demo left %v behind (%v)", left, err)
		}
	})
}

func TestTimeline(t *testing.T) {
	wantTidy(t)
	var out strings.Builder
	if err := run(t.Context(), &out); err != nil {
		t.Fatal(err)
	}
	rest := out.String()
	for _, want := range []string{"TERM", "final status", "status has returned", "RELEASES", "ACQUIRES", "leading", "WRITES THE COPY", "first copy: "} {
		var found bool
		if _, rest, found = strings.Cut(rest, want); !found {
			t.Fatalf("%q is missing or out of order:\n%s", want, &out)
		}
	}
}

type writerFunc func(string)

func (f writerFunc) Write(p []byte) (int, error) {
	f(string(p))
	return len(p), nil
}

func TestInterrupt(t *testing.T) {
	wantTidy(t)
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	err := run(ctx, writerFunc(func(line string) {
		if strings.HasPrefix(line, "Replica b") {
			interrupt()
		}
	}))
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want a cancellation", err)
	}
}
