package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

func TestStatusThroughALife(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		var seen []string
		look := func() {
			s := w.Status()
			text := fmt.Sprintf("%s, unready: %v", s.Phase, s.Unready)
			for _, g := range s.Goroutines {
				text += fmt.Sprintf(", %s %s %s since %v", g.Role, g.Name, g.State, g.Started.Sub(w.began))
			}
			seen = append(seen, text)
			wantError(t, s.Wedged, "")
		}
		w.onCampaign, w.onRelease = w.job("campaign", time.Second), w.job("release", 2*time.Second)
		w.Cache("pods", cache{func(ctx context.Context, report func(error)) error {
			for _, problem := range []error{errors.New("forbidden"), nil, errors.New("an outage after the sync")} {
				time.Sleep(time.Second)
				report(problem)
			}
			return idle(ctx)
		}, w.job("catch-up", time.Second)})
		w.Lead("loop", w.loop("loop", time.Second))

		look()
		w.run()
		for range 5 {
			look()
			w.pass(time.Second)
		}
		w.stop()
		w.pass(0)
		look()
		w.ends()
		look()

		const pods = ", cache pods running since 0s"
		wantList(t, seen,
			"starting, unready: starting",
			"starting, unready: pods: not ready yet, cache pods starting since 0s",
			"starting, unready: pods: forbidden, cache pods starting since 0s",
			"standby, unready: <nil>"+pods,
			"catching-up, unready: <nil>"+pods+", catch-up pods/catch-up running since 3s",
			"leading, unready: <nil>, write-loop loop running since 4s"+pods,
			"stopping, unready: shutting down: asked, write-loop loop stopping since 4s"+pods,
			"stopped, unready: shutting down: asked")
		wantContains(t, fmt.Sprint(w.Status().Steps), "map[background:0s caches:0s elector:0s release:2s servers:0s write-loops:1s]")
	})
}
