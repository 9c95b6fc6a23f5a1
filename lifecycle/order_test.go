package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

// everyRole returns the registrations of an operator whose steps up take 2s each.
func (w *world) everyRole(drain time.Duration) []func() {
	const step = 2 * time.Second
	w.onCampaign = w.job("campaign", step)
	return []func(){
		func() { w.Serve("server", w.server("server", step, drain)) },
		func() { w.Cache("cache", cache{w.server("cache", step, drain), w.job("catch-up", step)}) },
		func() { w.Background("background", w.loop("background", drain)) },
		func() { w.Init("init", w.job("init", step)) },
		func() { w.Lead("loop", w.loop("loop", drain)) },
	}
}

func (w *world) registerEveryRole() {
	for _, register := range w.everyRole(0) {
		register()
	}
}

func TestRolesDecideTheOrder(t *testing.T) {
	for seed := range uint64(20) {
		bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
			registrations := w.everyRole(time.Second)
			for _, i := range rand.New(rand.NewPCG(seed, 0)).Perm(len(registrations)) {
				registrations[i]()
			}
			w.onRelease = w.job("release", time.Second)
			w.onCampaign = func(ctx context.Context) error { return sleep(ctx, 2*time.Second) }
			w.run()
			w.pass(20 * time.Second)
			w.stop()
			w.ends()
			w.expect(`
				2s: server up
				4s: cache up, background up
				6s: won
				8s: catch-up done, open
				10s: init done, loop up
				20s: stop, loop cancelled
				21s: loop down, release
				22s: release done, close, background cancelled
				23s: background down, cache cancelled
				24s: cache down, server cancelled
				25s: server down, returned`)
			w.expectNoErrorLogged()
		})
	}
}

func TestStopAtEveryPointUnwindsOnlyWhatStarted(t *testing.T) {
	const rest = "close, background down, cache down, server down, returned"
	for point, want := range map[string]string{
		"binding":     "1s: server down, returned",
		"syncing":     "3s: cache down, server down, returned",
		"standby":     "5s: campaign aborted, " + rest,
		"catching up": "7s: catch-up aborted, release, " + rest,
		"leader init": "9s: init aborted, release, " + rest,
		"leading":     "11s: loop down, release, " + rest,
	} {
		for how, stop := range map[string]func(*world){
			"Stop":    func(w *world) { w.Stop("new config") },
			"context": func(w *world) { w.cancel(errors.New("new config")) },
		} {
			t.Run(point+" by "+how, func(t *testing.T) {
				bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
					instant, _, _ := strings.Cut(want, ":")
					stopAt, err := time.ParseDuration(instant)
					if err != nil {
						t.Fatal(err)
					}
					w.registerEveryRole()
					w.run()
					w.pass(stopAt)
					w.forget()
					stop(w)
					w.ends()
					w.expect(want)
					wantList(t, w.logged("Shutdown begins", "cause"), "new config")
					w.expectNoErrorLogged()
				})
			})
		}
	}
}

func TestStopBeforeRunStartsNothing(t *testing.T) {
	for _, stop := range []func(*world){
		func(w *world) { w.Stop("early"); w.Stop("again") },
		func(w *world) { w.Stop("early"); w.pass(2 * timeout) },
		func(w *world) { w.cancel(errors.New("early")) },
	} {
		bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
			w.registerEveryRole()
			stop(w)
			w.run()
			w.ends()
			w.expect(fmt.Sprint(time.Since(w.began), ": returned"))
			wantList(t, w.logged("Shutdown begins", "cause"), "early")
		})
	}
}

func TestWinAtTheMomentOfShutdownIsReleasedUnused(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		w.onCampaign = idle
		w.Init("init", w.job("init", 0))
		w.Lead("loop", w.loop("loop", 0))
		w.run()
		w.stop()
		w.ends()
		w.expect("0s: stop, won, release, close, returned")
	})
}

func TestLogTellsTheShutdownInOrder(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		// However slow the log, nothing overtakes the line with the cause.
		w.onLog = func(message string) {
			if message == "Shutdown begins" {
				time.Sleep(time.Second)
			}
		}
		w.Serve("metrics", w.server("metrics", 0, 0))
		w.Lead("quick", w.loop("quick", 0))
		w.Lead("slow", w.loop("slow", 11*time.Second))
		w.run()
		w.pass(time.Minute)
		w.stop()
		w.ends()
		wantList(t, w.logged("", "msg", "phase", "cause", "name", "role", "took", "outstanding"),
			"Phase changed starting",
			"Phase changed standby",
			"Phase changed catching-up",
			"Phase changed leading",
			"Shutdown begins asked",
			"Phase changed stopping",
			"Goroutine collected quick write-loop 0s",
			"Waiting for goroutines [slow]",
			"Waiting for goroutines [slow]",
			"Goroutine collected slow write-loop 11s",
			"Goroutine collected metrics server 0s",
			"Phase changed stopped")
	})
}

func TestFailureOnTheWayUpStartsNothingLater(t *testing.T) {
	fail := func(context.Context) error { return errBoom }
	failToStart := func(context.Context, func(error)) error { return errBoom }
	for name, c := range map[string]struct {
		arrange   func(*world)
		err, want string
	}{
		"server":   {func(w *world) { w.Serve("x", failToStart) }, "x: boom", "0s: returned"},
		"cache":    {func(w *world) { w.Cache("x", cache{run: failToStart}) }, "x: boom", "0s: returned"},
		"campaign": {func(w *world) { w.onCampaign = fail }, "campaign: boom", "0s: close, returned"},
		"catch-up": {
			func(w *world) { w.Cache("x", cache{w.server("x", 0, 0), fail}) },
			"x/catch-up: boom", "0s: x up, won, release, close, x down, returned",
		},
		"slow catch-up": {
			func(w *world) { w.Cache("x", cache{w.server("x", 0, 0), w.job("catch-up", time.Hour)}) },
			"x/catch-up: not caught up within 2m0s: context deadline exceeded",
			"0s: x up, won\n2m0s: catch-up aborted, release, close, x down, returned",
		},
		"init": {func(w *world) { w.Init("x", fail) }, "x: boom", "0s: won, open, release, close, returned"},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
				c.arrange(w)
				w.Lead("loop", w.loop("loop", 0))
				w.run()
				w.ends(c.err)
				w.expect(c.want)
			})
		})
	}
}

func TestRunReturnsEveryError(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		failOnStop := func(ctx context.Context) error { <-ctx.Done(); return errBoom }
		w.onRelease = func(context.Context) error { return errors.New("no answer") }
		w.onClose = w.onRelease
		w.Background("third", failOnStop)
		w.Lead("second", failOnStop)
		w.Lead("first", func(context.Context) error { time.Sleep(time.Second); return errBoom })
		w.run()
		err := w.wait()
		wantError(t, err, "first: boom\nsecond: boom\nrelease: no answer\nclosing the elector: no answer\nthird: boom")
		if !errors.Is(err, errBoom) {
			t.Error("the errors are not wrapped")
		}
		wantList(t, w.logged("Shutdown begins", "cause"), "first: boom")
		// A failure begins the shutdown before it is logged, so the lines may cross.
		collected := w.logged("Goroutine collected", "name", "err")
		slices.Sort(collected)
		wantList(t, collected, "first boom", "second boom", "third boom")
	})
}

func TestLinger(t *testing.T) {
	for name, c := range map[string]struct {
		linger, stopAt, drain time.Duration
		want                  string
	}{
		"comes before the release": {10 * time.Second, 5 * time.Second, 0, "15s: loop down, release, close, server down, returned"},
		"comes before the drain": {
			10 * time.Second, 5 * time.Second, 20 * time.Second,
			"15s: loop cancelled\n35s: loop down, release, close, server down, returned",
		},
		"is skipped if never ready":             {10 * time.Second, time.Second, 0, "1s: server down, returned"},
		"leaves the loops and the servers time": {timeout - 1, 5 * time.Second, 0, "1m5s: loop down, release, close\n2m2.5s: server down, returned"},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{Linger: c.linger}, func(_ *testing.T, w *world) {
				w.Serve("server", w.server("server", 2*time.Second, 0))
				w.Lead("loop", w.loop("loop", c.drain))
				w.run()
				w.pass(c.stopAt)
				w.forget()
				w.Stop("asked")
				w.ends()
				w.expect(c.want)
			})
		})
	}
}

func TestALingeringStandbyDoesNotWin(t *testing.T) {
	bubble(t, lifecycle.Options{Linger: 10 * time.Second}, func(_ *testing.T, w *world) {
		w.onCampaign = w.job("campaign", 5*time.Second)
		w.run()
		w.stop()
		w.ends()
		w.expect(`
			0s: stop, campaign aborted, close
			10s: returned`)
	})
}

func TestALingeringLeaderIsUnreadyAndStopsAtALoss(t *testing.T) {
	bubble(t, lifecycle.Options{Linger: 10 * time.Second, Rejoin: true}, func(t *testing.T, w *world) {
		w.Lead("loop", w.loop("loop", 0))
		w.run()
		w.stop()
		w.pass(time.Second)
		wantError(t, w.Status().Unready, "shutting down: asked")
		w.lose()
		w.ends()
		w.expect(`
			0s: won, open, loop up, stop
			1s: lost, loop down, close
			10s: returned`)
	})
}

func TestRunnersInOneProcessAreIndependent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newWorld(t, lifecycle.Options{}), newWorld(t, lifecycle.Options{})
		for _, w := range []*world{a, b} {
			w.Lead("loop", w.loop("loop", 0))
			w.run()
			w.forget()
		}
		a.lose()
		a.ends("lease lost")
		b.pass(10 * time.Minute)
		b.stop()
		b.ends()
		b.expect("10m0s: stop, loop down, release, close, returned")
	})
}
