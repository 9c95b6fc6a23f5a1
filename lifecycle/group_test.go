package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lifecycle"
)

var errAbsent = errors.New("absent")

// toggle returns a condition, and the channel on which a test sends its reports.
func toggle() (lifecycle.Condition, chan<- error) {
	reports := make(chan error)
	return func(ctx context.Context, report func(error)) error {
		for {
			select {
			case unmet := <-reports:
				report(unmet)
			case <-ctx.Done():
				return nil
			}
		}
	}, reports
}

// fullGroup has one goroutine of each role. Each step takes a second.
func (w *world) fullGroup(g *lifecycle.Group) error {
	w.note("setup")
	g.Lead("loop", w.loop("loop", time.Second))
	g.Init("init", w.job("init", time.Second))
	g.Background("background", func(ctx context.Context) error { return w.unwind(ctx, "background", 0) })
	g.Cache("cache", cache{w.server("cache", time.Second, 0), w.job("catch-up", time.Second)})
	return nil
}

func lead(run loop) func(*lifecycle.Group) error {
	return func(g *lifecycle.Group) error { g.Lead("loop", run); return nil }
}

func (w *world) groups() string { return fmt.Sprint(w.Status().Groups) }

func TestAGroupFollowsItsConditionInTheUsualOrder(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		while, set := toggle()
		must(t, w.Group("g", while, w.fullGroup))
		w.run()
		set <- errAbsent
		w.pass(10 * time.Second)
		if s := w.Status(); s.Phase != "leading" || s.Unready != nil || w.groups() != "[{g waiting absent}]" {
			t.Errorf("got %+v, want a ready leader whose group waits", s)
		}
		for _, unmet := range []error{nil, errAbsent, nil} {
			set <- unmet
			w.pass(10 * time.Second)
		}
		w.stop()
		w.ends()
		w.expect(`
			0s: won, open
			10s: setup
			11s: cache up
			12s: catch-up done
			13s: init done, loop up
			20s: loop cancelled
			21s: loop down, background down, cache down
			30s: setup
			31s: cache up
			32s: catch-up done
			33s: init done, loop up
			40s: stop, loop cancelled
			41s: loop down, release, close, background down, cache down, returned`)
		w.expectNoErrorLogged()
	})
}

func TestAGroupIsWarmOnAStandbyAndBuiltAfreshForEachTerm(t *testing.T) {
	bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
		w.onCampaign = func(ctx context.Context) error { return sleep(ctx, 10*time.Second) }
		w.Init("own", w.job("own init", 3*time.Second))
		must(t, w.Group("g", nil, w.fullGroup))
		w.run()
		wantContains(t, w.groups(), "g starting g/cache: starting")
		w.pass(5 * time.Second)
		wantContains(t, w.groups(), "g standby")
		w.pass(15 * time.Second)
		w.lose()
		w.pass(20 * time.Second)
		w.expect(`
			0s: setup
			1s: cache up
			10s: won, open
			11s: catch-up done
			13s: own init done
			14s: init done, loop up
			20s: lost, loop cancelled
			21s: loop down, background down, cache down, setup
			22s: cache up
			31s: won, open
			32s: catch-up done
			34s: own init done
			35s: init done, loop up`)
	})
}

func TestStoppingAGroupWaitsForItsWrites(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.run()
		must(t, w.Group("g", nil, lead(func(ctx context.Context) error {
			answered := scope.TrackWrite(lifecycle.Finishing(ctx))
			time.AfterFunc(time.Minute, func() { w.note("answered"); answered() })
			return w.unwind(ctx, "first", 0)
		})))
		w.pass(time.Second)
		done := w.StopGroup("g")
		must(t, w.Group("g", nil, lead(w.loop("second", 0))))
		<-done
		w.pass(time.Second)
		<-w.StopGroup("g")
		w.expect(`
			0s: won, open
			1s: first down
			1m0s: answered, second up
			1m1s: second down`)
		if s := w.Status(); len(s.Groups)+len(s.Goroutines) > 0 {
			t.Errorf("the stopped groups are still in %+v", s)
		}
	})
}

func TestAGroupThatHangsIsNamedAndKeepsTheLease(t *testing.T) {
	for name, c := range map[string]struct {
		stop func(*world)
		want string
	}{
		"in a shutdown":  {func(w *world) { w.Stop("asked") }, "2m0s: abandon, close, returned"},
		"when it stops":  {func(w *world) { w.StopGroup("g") }, "2m10s: abandon, close, returned"},
		"when resigning": {func(w *world) { _ = w.Resign("asked") }, "2m0s: abandon, close, returned"},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
				must(t, w.Group("g", nil, lead(w.hang)))
				w.run()
				w.forget()
				c.stop(w)
				wantList(t, stuckNames(t, w.wait()), "g/loop")
				w.expect(c.want)
			})
		})
	}
}

func TestAFailureInARunningGroupFailsTheProcess(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		must(t, w.Group("g", nil, lead(func(context.Context) error { return errBoom })))
		w.run()
		w.ends("g/loop: boom")
	})
}

func TestABadSetupIsRetriedAndDisturbsNobody(t *testing.T) {
	for want, bad := range map[string]func(*lifecycle.Group) error{
		"setup: boom":        func(g *lifecycle.Group) error { g.Lead("loop", idle); return errBoom },
		"setup: panic: boom": func(*lifecycle.Group) error { panic("boom") },
		`setup: cannot register write-loop "loop": duplicate name`: func(g *lifecycle.Group) error {
			g.Lead("loop", idle)
			g.Lead("loop", idle)
			return nil
		},
	} {
		bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
			must(t, w.Group("other", nil, lead(idle)))
			must(t, w.Group("bad", nil, func(g *lifecycle.Group) error {
				if time.Since(w.began) < 5*time.Second {
					return bad(g)
				}
				return lead(w.loop("recovered", 0))(g)
			}))
			w.run()
			wantContains(t, w.groups(), "{bad failed "+want, "{other leading <nil>}")
			w.pass(time.Minute)
			w.expect("0s: won, open\n7s: recovered up")
			wantList(t, w.logged("Group setup failed", "group"), "bad")
			w.stop()
			w.ends()
		})
	}
}

func TestGroupRefusesMistakes(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Lead("own", w.loop("own", time.Second))
		must(t, w.Group("g", nil, lead(idle)))
		w.run()
		const inUse = "the name is in use: choose another, or call StopGroup first"
		wantError(t, w.Group("g", nil, lead(idle)), `cannot add the group "g": `+inUse)
		wantError(t, w.Group("own", nil, lead(idle)), `cannot add the group "own": `+inUse)
		wantContains(t, fmt.Sprint(w.Group("", nil, lead(idle)), w.Group("h", nil, nil)), "the name is empty", "no setup function")
		<-w.StopGroup("unknown")
		wantContains(t, w.groups(), "[{g leading <nil>}]")
		w.stop()
		wantError(t, w.Group("late", nil, lead(idle)), `cannot add the group "late": the process is shutting down`)
		w.ends()
	})
}

func TestAGroupCanStopItself(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		must(t, w.Group("in-loop", nil, lead(func(context.Context) error { w.StopGroup("in-loop"); return nil })))
		must(t, w.Group("in-setup", nil, func(g *lifecycle.Group) error { w.StopGroup("in-setup"); return lead(w.loop("never", 0))(g) }))
		w.run()
		if s := w.Status(); s.Phase != "leading" || len(s.Groups) > 0 {
			t.Errorf("got %+v, want a leader with no groups", s)
		}
		w.expect("0s: won, open")
	})
}

func TestAFlappingConditionSetsUpAtMostOnceASecond(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		while, set := toggle()
		must(t, w.Group("g", while, func(g *lifecycle.Group) error { w.note("setup"); return lead(idle)(g) }))
		w.run()
		for range 25 {
			set <- errAbsent
			set <- nil
			w.pass(97 * time.Millisecond)
		}
		w.pass(time.Minute)
		wantContains(t, w.groups(), "g leading")
		w.expect("0s: won, open, setup\n1s: setup\n2s: setup\n3s: setup")
	})
}

func TestResign(t *testing.T) {
	bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
		w.Lead("own", w.loop("own", time.Second))
		must(t, w.Group("g", nil, lead(func(ctx context.Context) error {
			<-ctx.Done()
			return w.job("item", 2*time.Second)(lifecycle.Finishing(ctx))
		})))
		w.run()
		must(t, w.Resign("asked"))
		w.pass(3 * time.Second)
		if s := w.Status(); s.Phase != "standby" || s.Unready != nil {
			t.Errorf("got %+v, want a ready standby", s)
		}
		must(t, w.Resign("a standby has nothing to give up"))
		w.pass(time.Minute)
		w.expect(`
			0s: won, open, own up, own cancelled
			1s: own down
			2s: item done, release
			7s: won, open, own up`)
	})
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		wantContains(t, fmt.Sprint(w.Resign(""), lifecycle.New(lifecycle.Options{Rejoin: true}).Resign("")), "set Options.Rejoin", "election is off")
	})
}
