package lease

import (
	"context"
	"errors"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lifecycle"
)

// A replica is a real Runner on a real Elector.
type replica struct {
	*process
	log *check.Log
	// led gets the time at which each term's write loop begins.
	led    chan time.Time
	result chan error
}

// run returns once loop leads.
func (w *world) run(opts lifecycle.Options, loop func(context.Context, *Elector)) replica {
	r := replica{process: w.spawn("a"), led: make(chan time.Time, 1), result: make(chan error, 1)}
	r.log, opts.Elector = r.logging(), r.Elector
	runner := lifecycle.New(opts)
	runner.Lead("loop", func(ctx context.Context) error {
		r.led <- time.Now()
		loop(ctx, r.Elector)
		<-ctx.Done()
		return nil
	})
	go func() { r.result <- runner.Run(r.ctx) }()
	<-r.led
	synctest.Wait()
	return r
}

func idle(context.Context, *Elector) {}

// writeFor is a loop whose one write takes d.
func writeFor(t *testing.T, d time.Duration) func(context.Context, *Elector) {
	return func(ctx context.Context, e *Elector) {
		_ = call(ctx, e.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(d)}), http.MethodPut, configMaps)
	}
}

func TestRunnerRenewsThroughTheDrainAndThenReleases(t *testing.T) {
	inWorld(t, withLegacy, func(t *testing.T, w *world) {
		a, began := w.run(lifecycle.Options{}, writeFor(t, time.Minute)), time.Now()
		won := w.spawn("b").standBy()
		a.stop()
		check.NoError(t, <-a.result)
		wantBetween(t, "the handover", (<-won).Sub(began), time.Minute, time.Minute+10*hop)
		check.Equal(t, "errors logged", len(a.log.Matching(`"error"`)), 0)
	})
}

func TestWriteRunsOnWhenTheStopIsPassedOnThroughAChannel(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a, began := w.run(lifecycle.Options{}, func(ctx context.Context, e *Elector) {
			own, cancel := context.WithCancel(context.Background())
			context.AfterFunc(ctx, cancel)
			writeFor(t, time.Minute)(own, e)
		}), time.Now()
		won := w.spawn("b").standBy()
		a.stop()
		check.NoError(t, <-a.result)
		wantBetween(t, "the handover", (<-won).Sub(began), time.Minute, time.Minute+10*hop)
	})
}

func TestRunnerLeavesTheLeaseOfAStuckLoopToExpire(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.run(lifecycle.Options{}, func(context.Context, *Elector) { <-t.Context().Done() })
		won, began := w.spawn("b").standBy(), time.Now()
		a.stop()
		_, stuck := errors.AsType[*lifecycle.StuckError](<-a.result)
		check.Equal(t, "stuck", stuck, true)
		check.Equal(t, "the shutdown", time.Since(began), 2*time.Minute)
		wantBetween(t, "the takeover", (<-won).Sub(began)-2*time.Minute, w.LeaseDuration-w.RetryPeriod, w.LeaseDuration+5*hop)
		check.Equal(t, "releases", w.count("a release"), 0)
	})
}

func TestRunnerReturnsBeforeALostLeaseExpires(t *testing.T) {
	atEachProfile(t, func(t *testing.T, w *world) {
		a := w.run(lifecycle.Options{}, func(context.Context, *Elector) { <-t.Context().Done() })
		sent := time.Now().Add(-2 * hop)
		w.outage(outages["answers lost"])
		check.Error(t, <-a.result, "no renewal succeeded")
		check.Equal(t, "time since the last answered write", time.Since(sent), w.LeaseDuration)
		check.Equal(t, "releases", w.count("a release"), 0)
	})
}

// cutOff returns a second after a loss that cancelled a write, as the server
// comes back.
func cutOff(t *testing.T, w *world) (_ replica, lostAt time.Time) {
	a := w.run(lifecycle.Options{Rejoin: true}, func(ctx context.Context, e *Elector) {
		sleep.For(ctx, e.Status().Remaining-time.Second)
		writeFor(t, time.Hour)(ctx, e)
	})
	lostAt = time.Now().Add(a.Status().Remaining)
	w.outage(outages["stalled"])
	time.Sleep(time.Until(lostAt) + time.Second)
	w.heal()
	return a, lostAt
}

func TestRejoinHoldsTheLeaseWhileCancelledWritesHaveTheirMargin(t *testing.T) {
	atEachProfile(t, func(t *testing.T, w *world) {
		a, lostAt := cutOff(t, w)
		time.Sleep(min(w.RetryPeriod, w.Margin()/2))
		status := a.Status()
		check.Equal(t, "the Lease names the new campaign", status.Holder == status.Identity && w.count("a acquire") > 1, true)
		check.Equal(t, "leading", status.Leading, false)
		check.Equal(t, "time from the loss to the next loop", (<-a.led).Sub(lostAt), w.Margin())
		a.log.WantOnce(t, "may still land")
		a.kill()
		<-a.result
	})
}

func TestStopInThatMarginDoesNotHandOverEarly(t *testing.T) {
	// The margin is longer than the time that a release is given.
	inWorld(t, Options{Profile: Kubernetes, LeaseDuration: time.Minute}, func(t *testing.T, w *world) {
		a, lostAt := cutOff(t, w)
		time.Sleep(w.RetryPeriod)
		won := w.spawn("b").standBy()
		a.stop()
		check.NoError(t, <-a.result)
		wantBetween(t, "the handover", (<-won).Sub(lostAt), w.Margin(), w.Margin()+4*hop)
	})
}

func TestRunnerRejoinsAfterAnyOutage(t *testing.T) {
	for name, outage := range outages {
		t.Run(name, func(t *testing.T) {
			inWorld(t, withLegacy, func(t *testing.T, w *world) {
				a := w.run(lifecycle.Options{Rejoin: true}, idle)
				limit := w.RetryPeriod
				if outage.unanswered {
					// Its claims land, so it may have given the Lease back for the others to try.
					limit += w.HeadStart()
				}
				for _, length := range []time.Duration{w.RenewDeadline + hop, w.LeaseDuration, 5 * time.Minute} {
					w.outage(outage)
					time.Sleep(length)
					w.heal()
					back := time.Now()
					wantBetween(t, "the rejoin", (<-a.led).Sub(back), 0, limit)
				}
				a.stop()
				check.NoError(t, <-a.result)
				check.Equal(t, "holders", w.holder(w.lease)+w.holder(w.legacy), "")
			})
		})
	}
}
