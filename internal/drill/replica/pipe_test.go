//go:build unix

package replica

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.uber.org/goleak"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// start runs a shell that logs "second", and then exits, once next is called.
func start(t *testing.T) (r *Replica, next func()) {
	trigger := filepath.Join(t.TempDir(), "next")
	script := `echo first; until [ -e "$0" ]; do sleep 0.01; done; echo second`
	spec := Spec{Path: "/bin/sh", Args: []string{"-c", script, trigger}, Env: []string{"PATH=" + os.Getenv("PATH")}}
	r, err := New("a", spec, &rest.Config{}, &proxy.Recorder{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = r.Close() })
	if err := r.Start(); err != nil {
		t.Fatal(err)
	}
	if _, err := r.WaitLine(t.Context(), 0, func(Line) bool { return true }); err != nil {
		t.Fatal(err)
	}
	return r, func() {
		if err := os.WriteFile(trigger, nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

func TestBlockedLogHoldsTheProcessAndLosesNothing(t *testing.T) {
	r, next := start(t)
	unblock := r.BlockLog()
	next()
	moment, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	if _, err := r.Wait(moment); err == nil {
		t.Error("the process got its line out")
	}
	unblock()
	if code, err := r.Wait(t.Context()); code != 0 || err != nil || r.Output() != "first\nsecond\n" {
		t.Errorf("it exited with %d, %v and logged %.100q", code, err, r.Output())
	}
}

func TestClosedLogSendsSIGPIPE(t *testing.T) {
	r, next := start(t)
	r.CloseLog()
	next()
	if code, err := r.Wait(t.Context()); code == 0 || err != nil {
		t.Errorf("it exited with %d, %v", code, err)
	}
}
