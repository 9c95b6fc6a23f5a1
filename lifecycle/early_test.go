package lifecycle_test

import (
	"context"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lifecycle"
)

func beforeRelease(run loop) loop {
	return func(ctx context.Context) error { return run(scope.StopBeforeRelease(ctx)) }
}

func TestAnEarlyStopComesBeforeTheReleaseAndSparesARejoin(t *testing.T) {
	bubble(t, lifecycle.Options{Rejoin: true}, func(_ *testing.T, w *world) {
		w.Background("early", beforeRelease(w.loop("early", 6*time.Second)))
		w.Background("background", w.loop("background", 0))
		w.run()
		w.lose()
		w.pass(10 * time.Second)
		w.forget()
		w.stop()
		w.ends()
		w.expect(`
			10s: stop, early cancelled
			16s: early down, release, close, background down, returned`)
	})
}

func TestAnEarlyStopThatHangsIsNamedAndKeepsTheLease(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Background("early", beforeRelease(w.hang))
		w.run()
		w.forget()
		w.stop()
		w.ends("shutdown timed out waiting for early")
		wantContains(t, w.transcript(), "abandon")
	})
}
