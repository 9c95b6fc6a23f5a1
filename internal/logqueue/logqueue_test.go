package logqueue

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
)

func TestBlockedLogKeepsOrderAndBoundsMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q Queue
		var lines []string
		unblock := make(chan struct{})
		logger := q.Wrap(funcr.New(func(name, line string) {
			<-unblock
			lines = append(lines, name+" "+line)
		}, funcr.Options{})).WithName("elector").WithValues("lease", "l")

		logger.Error(errors.New("broken"), "first")
		synctest.Wait()
		logger.V(3).Info("too verbose")
		began := time.Now()
		for range 5 {
			q.Flush(time.Second)
		}
		equal(t, "time that Flush waits before the log counts as blocked", time.Since(began), BlockedAfter)
		for i := range maxLines + 7 {
			logger.Info("line", "n", i)
		}

		close(unblock)
		synctest.Wait()
		logger.Info("last")
		q.Flush(time.Second)
		equal(t, "lines", len(lines), maxLines+3)
		equal(t, "first line", lines[0], `elector "msg"="first" "error"="broken" "lease"="l"`)
		equal(t, "last line that fitted", strings.HasSuffix(lines[maxLines], `"n"=999`), true)
		equal(t, "count of dropped lines", strings.HasSuffix(lines[maxLines+1], `"lines"=7`), true)
	})
}

// A lockingSink blocks in Enabled, as klog does with -vmodule while a write is blocked.
type lockingSink struct {
	logr.LogSink
	unblock <-chan struct{}
}

func (s lockingSink) Enabled(level int) bool {
	<-s.unblock
	return s.LogSink.Enabled(level)
}

func TestAskingForTheVerbosityNeverBlocks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q Queue
		lines, unblock := 0, make(chan struct{})
		logger := q.Wrap(logr.New(lockingSink{funcr.New(func(string, string) { lines++ }, funcr.Options{Verbosity: 6}).GetSink(), unblock}))
		logger.V(2).Info("queued")
		logger.V(8).Info("too verbose")

		close(unblock)
		q.Flush(time.Second)
		equal(t, "lines", lines, 1)
		equal(t, "level 6 is enabled", logger.V(6).Enabled(), true)
		equal(t, "level 7 is enabled", logger.V(7).Enabled(), false)
	})
}

func TestABurstLosesNoLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q Queue
		lines := 0
		for range 2 * maxLines {
			q.Add(logr.Discard(), func() { time.Sleep(time.Microsecond); lines++ })
		}
		q.Flush(time.Second)
		equal(t, "lines", lines, 2*maxLines)
	})
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
