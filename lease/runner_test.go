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
	"github.com/stepdown/stepdown/lifecycle"
)

// A replica is a real Runner on a real Elector.
type replica struct {
	*process
	log *journal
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
		must(t, <-a.result)
		wantBetween(t, "the handover", (<-won).Sub(began), time.Minute, time.Minute+10*hop)
		want(t, "errors logged", len(a.log.matching(`"error"`)), 0)
	})
}

func TestRunnerLeavesTheLeaseOfAStuckLoopToExpire(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.run(lifecycle.Options{}, func(context.Context, *Elector) { <-t.Context().Done() })
		won, began := w.spawn("b").standBy(), time.Now()
		a.stop()
		_, stuck := errors.AsType[*lifecycle.StuckError](<-a.result)
		want(t, "stuck", stuck, true)
		want(t, "the shutdown", time.Since(began), 2*time.Minute)
		wantBetween(t, "the takeover", (<-won).Sub(began)-2*time.Minute, w.duration-w.retry, w.duration+5*hop)
		want(t, "releases", w.count("a release"), 0)
	})
}

func TestRunnerReturnsBeforeALostLeaseExpires(t *testing.T) {
	atEachProfile(t, func(t *testing.T, w *world) {
		a := w.run(lifecycle.Options{}, func(context.Context, *Elector) { <-t.Context().Done() })
		sent := time.Now().Add(-2 * hop)
		w.outage(outages["answers lost"])
		wantError(t, <-a.result, "no renewal succeeded")
		want(t, "time since the last answered write", time.Since(sent), w.duration)
		want(t, "releases", w.count("a release"), 0)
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
		time.Sleep(min(w.retry, w.margin()/2))
		status := a.Status()
		want(t, "the Lease names the new campaign", status.Holder == status.Identity && w.count("a acquire") > 1, true)
		want(t, "leading", status.Leading, false)
		want(t, "time from the loss to the next loop", (<-a.led).Sub(lostAt), w.margin())
		a.log.wantOnce(t, "may still land")
		a.kill()
		<-a.result
	})
}

func TestStopInThatMarginDoesNotHandOverEarly(t *testing.T) {
	// The margin is longer than the time that a release is given.
	inWorld(t, Options{Profile: Kubernetes, LeaseDuration: time.Minute}, func(t *testing.T, w *world) {
		a, lostAt := cutOff(t, w)
		time.Sleep(w.retry)
		won := w.spawn("b").standBy()
		a.stop()
		must(t, <-a.result)
		wantBetween(t, "the handover", (<-won).Sub(lostAt), w.margin(), w.margin()+4*hop)
	})
}

func TestRunnerRejoinsAfterAnyOutage(t *testing.T) {
	for name, outage := range outages {
		t.Run(name, func(t *testing.T) {
			inWorld(t, withLegacy, func(t *testing.T, w *world) {
				a := w.run(lifecycle.Options{Rejoin: true}, idle)
				for _, length := range []time.Duration{w.renewDeadline + hop, w.duration, 5 * time.Minute} {
					w.outage(outage)
					time.Sleep(length)
					w.heal()
					back := time.Now()
					wantBetween(t, "the rejoin", (<-a.led).Sub(back), 0, w.retry)
				}
				a.stop()
				must(t, <-a.result)
				want(t, "holders", w.holder(w.lease)+w.holder(w.legacy), "")
			})
		})
	}
}
