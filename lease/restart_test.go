package lease

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/handover"
	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lifecycle"
)

const quiet = election.UncertainWriteWait

// withEachLock uses the longest timings, so that no test passes through an expiry.
func withEachLock(t *testing.T, test func(*testing.T, *world)) {
	for name, opts := range map[string]Options{
		"one lock":   {Profile: SingleNode},
		"annotation": {Profile: SingleNode, LegacyConfigMap: "old", LegacyStyle: Annotation},
		"for life":   {Profile: SingleNode, LegacyConfigMap: "old", LegacyStyle: ForLife},
	} {
		t.Run(name, func(t *testing.T) { inWorld(t, opts, test) })
	}
}

// inPlace returns a function that kills the Pod's process, and makes the next one.
func (w *world) inPlace(pod string) (restart func() *process) {
	dir, life := w.t.TempDir(), 0
	var p *process
	return func() *process {
		if p != nil {
			p.kill()
			p.freeStateDir()
		}
		life++
		p = w.spawn(fmt.Sprint(pod, ".", life))
		p.opts.StateDir = dir
		return p
	}
}

func TestRestartWithoutAStandby(t *testing.T) {
	withEachLock(t, func(t *testing.T, w *world) {
		restart := w.inPlace("a")
		restart().mustWin()
		for range 3 {
			p, began := restart(), time.Now()
			term := p.mustWin()
			wait := quiet + election.RestartHeadStart
			wantBetween(t, "the campaign", time.Since(began), wait, wait+10*hop)
			check.Equal(t, "the holder", w.holder(w.lease), term.Identity())
		}
	})
}

func TestRestartAfterAReleaseDoesNotWait(t *testing.T) {
	withEachLock(t, func(t *testing.T, w *world) {
		restart := w.inPlace("a")
		check.NoError(t, restart().mustWin().Release(t.Context()))
		p, began := restart(), time.Now()
		p.FreePredecessor(p.ctx)
		p.mustWin()
		wantBetween(t, "the campaign", time.Since(began), 0, 10*hop)
	})
}

// A neverSynced is a cache that never syncs. If it has an error, it fails at once.
type neverSynced struct{ err error }

func (c neverSynced) Run(ctx context.Context, _ func(error)) error {
	if c.err == nil {
		<-ctx.Done()
	}
	return c.err
}

func (neverSynced) CatchUp(context.Context) error { return nil }

func (p *process) runWith(cache lifecycle.Cache) {
	runner := lifecycle.New(lifecycle.Options{Elector: p.Elector})
	runner.Cache("cache", cache)
	p.world.goroutines.Go(func() { _ = runner.Run(p.ctx) })
}

func TestRestartHandsTheLeaseToAStandby(t *testing.T) {
	for name, c := range map[string]struct {
		life  func(*process)
		takes time.Duration
	}{
		"it campaigns at once":  {func(p *process) { p.standBy() }, quiet},
		"its cache never syncs": {func(p *process) { p.runWith(neverSynced{}) }, quiet},
		"its cache fails":       {func(p *process) { p.runWith(neverSynced{errors.New("broken")}) }, quiet},
		"it crashes again": {func(p *process) {
			p.runWith(neverSynced{})
			time.AfterFunc(10*hop, p.kill)
		}, time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			withEachLock(t, func(t *testing.T, w *world) {
				restart, b := w.inPlace("a"), w.spawn("b")
				dead, notices := restart().mustWin().Identity(), b.notices()
				won := b.standBy()
				time.Sleep(w.RetryPeriod * 3 / 2)

				began := time.Now()
				c.life(restart())
				wantBetween(t, "the takeover", (<-won).Sub(began), c.takes, c.takes+15*hop)
				got := <-notices
				wantPredecessor(t, got, dead, handover.ProvedDead, handover.LastRenewal)
				wantBetween(t, "the time from the last renewal to the crash", began.Sub(got.GapStart), w.RetryPeriod/2-5*hop, w.RetryPeriod/2+5*hop)
			})
		})
	}
}

// A shortened claim has the same duration as a release, so it looks like one once its
// holder is cleared.
func TestRestartKeepsTheQuietPeriodIfTheHolderIsClearedByHand(t *testing.T) {
	for name, life := range map[string]time.Duration{"never renewed": hop, "renewed": 2 * time.Minute} {
		t.Run(name, func(t *testing.T) {
			withEachLock(t, func(t *testing.T, w *world) {
				restart := w.inPlace("a")
				restart().mustWin()
				won := w.spawn("b").standBy()
				time.Sleep(life)

				began := time.Now()
				restart().runWith(neverSynced{})
				time.Sleep(quiet / 5)
				w.edit(func(r *election.Record) {
					check.Equal(t, "the duration", r.Duration, election.ReleasedDuration)
					r.Holder = ""
				})
				wantBetween(t, "the takeover", (<-won).Sub(began), quiet, quiet/5+time.Second+15*hop)
			})
		})
	}
}

func TestRestartThatCannotWriteTheLegacyLockStandsAside(t *testing.T) {
	inWorld(t, withLegacy, func(t *testing.T, w *world) {
		restart := w.inPlace("a")
		restart().mustWin()
		w.setFate(func(via simStore, req *election.Request) fate {
			if via.pod == "a" && via.lock == w.legacy && req.Verb != election.Read {
				return fate{dropped: true, err: errForbidden}
			}
			return fate{there: hop, back: hop}
		})
		restart().standBy()
		time.Sleep(2 * time.Second)
		won := w.spawn("b").standBy()
		time.Sleep(w.RenewDeadline + w.LeaseDuration)
		check.Equal(t, "terms of the healthy replica", len(won), 1)
	})
}

func TestRestartInAnOutageFreesTheLeaseAfterwards(t *testing.T) {
	inWorld(t, Options{Profile: SingleNode}, func(t *testing.T, w *world) {
		restart := w.inPlace("a")
		restart().mustWin()
		w.outage(outages["refused"])
		p := restart()
		p.FreePredecessor(p.ctx)
		time.Sleep(time.Minute + hop)
		w.heal()
		time.Sleep(w.RetryPeriod)
		check.Equal(t, "the holder", w.holder(w.lease), "")
	})
}

func TestFirstProcessMakesNoRequestBeforeItsCampaign(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		w.inPlace("a")().runWith(neverSynced{})
		time.Sleep(time.Minute)
		w.locked(func() { check.Equal(t, "kinds of request", len(w.requests), 0) })
	})
}
