package lifecycle_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// blockLog returns a function that blocks the log, and one that lets it drain.
func (w *world) blockLog() (block, drain func()) {
	var blocked atomic.Bool
	drained := make(chan struct{})
	w.onLog = func(string) {
		if blocked.Load() {
			select {
			case <-drained:
			case <-w.over:
			}
		}
	}
	return func() { blocked.Store(true) }, func() { close(drained) }
}

func TestAWinIsGivenBackWhileTheLogIsBlocked(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		block, drain := w.blockLog()
		w.onCampaign = func(ctx context.Context) error { block(); return sleep(ctx, time.Second) }
		w.Lead("loop", w.loop("loop", 0))
		w.run()
		w.pass(time.Minute)
		if s := w.Status(); s.Phase != "standby" || !s.LogBlocked || s.Unready != nil {
			t.Errorf("got %+v, want a ready standby with a blocked log", s)
		}
		drain()
		w.pass(time.Minute)
		w.expect(`
			1s: won
			4s: release
			1m1s: won, open, loop up`)
		wantList(t, w.logged("Phase changed", "phase"), "starting", "standby", "catching-up", "standby", "catching-up", "leading")
		wantList(t, w.logged("Giving up the term because the log is blocked"), "")
	})
}

func TestALeaderStepsDownDespiteABlockedLog(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		block, _ := w.blockLog()
		w.Lead("loop", w.loop("loop", 0))
		w.run()
		block()
		w.stop()
		w.ends()
		w.expect(`
			0s: won, open, loop up, stop
			3s: loop down, release, close, returned`)
	})
}

func TestACatchUpGivesUpTheLeaseDespiteABlockedLog(t *testing.T) {
	for name, c := range map[string]struct {
		catchUp   loop
		err, want string
	}{
		"that fails": {
			func(context.Context) error { return errBoom },
			"pods/catch-up: boom", "0s: won\n3s: release, close, returned",
		},
		"that is stuck in the log": {
			func(ctx context.Context) error { klog.FromContext(ctx).Info("Waiting"); return nil },
			"pods/catch-up: not caught up within 2m0s\nshutdown timed out waiting for pods/catch-up",
			"0s: won\n2m6s: release\n4m3s: close, returned",
		},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
				block, _ := w.blockLog()
				w.Cache("pods", cache{serving(idle), func(ctx context.Context) error { block(); return c.catchUp(ctx) }})
				w.run()
				w.ends(c.err)
				w.expect(c.want)
			})
		})
	}
}

func TestRunReturnsDespiteABlockedElector(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.onClose = w.hang
		w.run()
		w.stop()
		w.ends("the shutdown did not finish after its timeout: the elector or the log is blocked")
		w.expect(`
			0s: won, open, stop, release, close
			2m4s: returned`)
		w.pass(2 * time.Second)
		wantError(t, w.Status().Wedged, "the shutdown is 6s past its timeout")
	})
}

func TestAGoroutineThatNeverBecomesReadyIsNamed(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Serve("webhook", w.server("webhook", time.Hour, 0))
		w.run()
		w.pass(time.Minute)
		wantList(t, w.logged("Waiting for a goroutine to become ready", "name"), "webhook")
	})
}
