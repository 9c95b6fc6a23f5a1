package lifecycle_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/handover"
	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lifecycle"
)

// takesOverFrom makes each campaign take 10 s, and any gap start with the campaign.
func (w *world) takesOverFrom(p handover.Predecessor) {
	w.onCampaign = func(ctx context.Context) error {
		if p.GapFrom != "" {
			p.GapStart = time.Now()
		}
		if err := sleep(ctx, 10*time.Second); err != nil {
			return err
		}
		scope.From(ctx).Won(scope.Notice{Predecessor: p, RecordEvent: func(message string) { w.note("event %s", message) }})
		return nil
	}
}

func (w *world) catchUpTakes(d time.Duration) {
	w.Cache("cache", cache{
		run:     func(ctx context.Context, report func(error)) error { report(nil); return idle(ctx) },
		catchUp: func(ctx context.Context) error { return sleep(ctx, d) },
	})
}

func (w *world) handoversLogged() []string {
	return w.logged("Handover complete", "identity", "cause", "previousHolder", "gap", "gapFrom", "catchUp")
}

func TestHandoverIsReportedOnceWhenTheGuardOpens(t *testing.T) {
	for _, c := range []struct {
		from        handover.Predecessor
		line, event string
	}{
		{handover.Predecessor{Cause: handover.FirstElection}, "first-election  2s", ": cause first-election"},
		{
			handover.Predecessor{Holder: "a\n", Cause: handover.Released, GapFrom: handover.Release},
			"released a\n 12s release 2s", ` from "a\n": cause released, gap 12s since it saw the release`,
		},
		{
			handover.Predecessor{Holder: "a", Cause: handover.Expired, GapFrom: handover.LastRenewal},
			"expired a 12s last-renewal 2s", ` from "a": cause expired, gap 12s since it saw the last renewal`,
		},
		{
			handover.Predecessor{Cause: handover.Cleared, GapFrom: handover.Clearing},
			"cleared  12s clearing 2s", ": cause cleared, gap 12s since it saw the Lease cleared",
		},
		{
			handover.Predecessor{Holder: "a", Cause: handover.ProvedDead, GapFrom: handover.FirstRead},
			"proved-dead a 12s first-read 2s", ` from "a": cause proved-dead, gap at least 12s (counted from its first read of the Lease)`,
		},
	} {
		t.Run(string(c.from.Cause), func(t *testing.T) {
			bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
				w.takesOverFrom(c.from)
				w.catchUpTakes(2 * time.Second)
				must(t, w.Group("group", nil, func(_ context.Context, g *lifecycle.Group) error { g.Lead("loop", idle); return nil }))
				w.run()
				w.pass(time.Minute)
				w.expect(fmt.Sprintf("10s: won\n12s: open, event term-1 took over%s, catch-up 2s", c.event))
				wantList(t, w.handoversLogged(), "term-1 "+c.line)
			})
		})
	}
}

func TestNoReportUnderAnElectorThatTellsNothing(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.run()
		wantList(t, w.handoversLogged())
	})
}

func TestTermThatNeverOpensIsNoHandover(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.takesOverFrom(handover.Predecessor{Cause: handover.FirstElection})
		w.catchUpTakes(time.Minute)
		w.run()
		w.pass(11 * time.Second)
		w.stop()
		w.ends()
		w.expect("10s: won\n11s: stop, release, close, returned")
		wantList(t, w.handoversLogged())
	})
}
