package logging

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// isolate undoes Setup after the test, and captures standard error.
func isolate(t *testing.T) (stderr func() string) {
	file, err := os.Create(filepath.Join(t.TempDir(), "stderr"))
	if err != nil {
		t.Fatal(err)
	}
	original, state, logger, flags := os.Stderr, klog.CaptureState(), slog.Default(), log.Flags()
	os.Stderr = file
	t.Cleanup(func() {
		os.Stderr = original
		state.Restore()
		slog.SetDefault(logger)
		log.SetOutput(original)
		log.SetFlags(flags)
		_ = file.Close()
	})
	return func() string {
		data, _ := os.ReadFile(file.Name())
		return string(data)
	}
}

func mustSetup(t *testing.T, format string, verbosity int, own logr.Logger) {
	t.Helper()
	if err := Setup(format, verbosity, own); err != nil {
		t.Fatal(err)
	}
}

func messages(t *testing.T, output string) (got []string) {
	t.Helper()
	for line := range strings.Lines(output) {
		var record struct{ Level, Msg string }
		if err := json.Unmarshal([]byte(line), &record); err != nil {
			t.Errorf("%q is not JSON: %v", line, err)
		}
		got = append(got, record.Level+" "+record.Msg)
	}
	return got
}

func TestJSONTakesInEveryLogger(t *testing.T) {
	stderr := isolate(t)
	mustSetup(t, "json", 2, logr.Logger{})
	klog.FromContext(context.Background()).Info("contextual")
	klog.Warningf("two\nlines")
	klog.Errorf("printf")
	klog.V(2).Infof("verbose")
	klog.V(3).Infof("hidden")
	klog.Background().V(3).Info("hidden")
	log.Print("log")
	slog.Error("slog")

	want := []string{"INFO contextual", "INFO two\nlines", "ERROR printf", "DEBUG verbose", "INFO log", "ERROR slog"}
	if got := messages(t, stderr()); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestJSONKeepsTheVerbosityOfKlogsOwnFlag(t *testing.T) {
	stderr := isolate(t)
	if err := new(klog.Level).Set("4"); err != nil {
		t.Fatal(err)
	}
	mustSetup(t, "json", 0, logr.Logger{})
	klog.Background().V(4).Info("shown")
	klog.Background().V(5).Info("hidden")
	if got := messages(t, stderr()); !slices.Equal(got, []string{"DEBUG shown"}) {
		t.Errorf("got %q", got)
	}
}

func TestOwnLoggerGetsTheLines(t *testing.T) {
	stderr := isolate(t)
	var own strings.Builder
	mustSetup(t, "json", 0, logr.FromSlogHandler(slog.NewJSONHandler(&own, nil)))
	klog.Infof("printf")
	klog.Background().Info("contextual")
	if got := messages(t, own.String()); !slices.Equal(got, []string{"INFO printf", "INFO contextual"}) || stderr() != "" {
		t.Errorf("got %q, and %q on standard error", got, stderr())
	}
}

func TestKlogIsNotSentToItself(t *testing.T) {
	stderr := isolate(t)
	mustSetup(t, "text", 0, klog.Background().WithName("operator"))
	klog.InfoS("once")
	if strings.Count(stderr(), `"once"`) != 1 {
		t.Errorf("got %q", stderr())
	}
}

func TestBadSettings(t *testing.T) {
	isolate(t)
	for _, err := range []error{Setup("yaml", 0, logr.Logger{}), Setup("", -1, logr.Logger{}), Setup("", math.MaxInt, logr.Logger{})} {
		if !errors.Is(err, lifecycle.ErrUsage) {
			t.Errorf("got %v, want bad usage", err)
		}
	}
}
