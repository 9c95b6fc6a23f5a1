package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lifecycle"
)

type setup = func(context.Context, *lifecycle.Group) error

// fullGroup has one goroutine of each role. Each step of its start takes a second, and
// so does the drain of its write loop.
func (w *world) fullGroup(_ context.Context, g *lifecycle.Group) error {
	w.note("setup")
	g.Lead("write", w.loop("write", time.Second))
	g.Init("init", w.job("init", time.Second))
	g.Background("background", w.loop("background", 0))
	g.Cache("cache", cache{w.server("cache", time.Second, 0), w.job("catch-up", time.Second)})
	return nil
}

func leads(run loop) setup {
	return func(_ context.Context, g *lifecycle.Group) error {
		g.Lead("loop", run)
		return nil
	}
}

func (w *world) addGroup(name string, while lifecycle.Condition, setup setup) {
	w.t.Helper()
	wantError(w.t, w.Group(name, while, setup), "")
}

func (w *world) expectGroups(want ...string) {
	w.t.Helper()
	synctest.Wait()
	var got []string
	for _, g := range w.Status().Groups {
		got = append(got, fmt.Sprintf("%s %s %s: %v", g.Name, g.State, g.WaitingFor, g.Reason))
	}
	wantList(w.t, got, want...)
}

// A toggle is a condition that reports what the test sends it.
type toggle chan error

func (c toggle) run(ctx context.Context, report func(error)) error {
	for {
		select {
		case unmet := <-c:
			report(unmet)
		case <-ctx.Done():
			return nil
		}
	}
}

var errMissing = errors.New("missing")

func TestAGroupStartsAndStopsInOrderWithItsCondition(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		condition := make(toggle)
		w.addGroup("g", condition.run, w.fullGroup)
		w.run()
		condition <- errMissing
		w.expectGroups("g waiting condition: missing")
		w.expect("0s: won, open")
		wantError(t, w.Status().Unready, "")

		for _, at := range []int{0, 4} {
			condition <- nil
			w.expectGroups("g starting caches: g/cache: not ready yet")
			w.pass(time.Second)
			w.expectGroups("g catching-up catch-up: g/cache/catch-up: not ready yet")
			w.pass(2 * time.Second)
			w.expectGroups("g leading : <nil>")
			condition <- errMissing
			w.expectGroups("g stopping goroutines: g/write")
			w.pass(time.Second)
			w.expect(fmt.Sprintf(`
				%ds: setup
				%ds: cache up, background up
				%ds: catch-up done
				%ds: init done, write up, write cancelled
				%ds: write down, background down, cache down`, at, at+1, at+2, at+3, at+4))
		}
		wantList(t, w.logged("Group state changed", "state", "reason")[:4], "waiting missing", "starting", "leading", "stopping missing")
		w.stop()
		w.ends()
		w.expectNoErrorLogged()
	})
}

func TestAGroupFitsIntoTheOrderOfTheProcess(t *testing.T) {
	bubble(t, lifecycle.Options{Linger: 3 * time.Second}, func(t *testing.T, w *world) {
		w.Cache("own cache", cache{w.server("own cache", time.Second, 0), w.job("own catch-up", 2*time.Second)})
		w.Init("own init", w.job("own init", time.Second))
		w.addGroup("g", nil, w.fullGroup)
		w.onCampaign = w.job("campaign", time.Second)
		w.run()
		w.pass(time.Second)
		wantContains(t, w.Status().Unready.Error(), "g/cache: not ready yet")
		w.pass(time.Second)
		w.expectGroups("g standby lease: <nil>")
		w.pass(8 * time.Second)
		w.stop()
		w.ends()
		w.expect(`
			1s: own cache up, setup
			2s: cache up, background up
			3s: campaign done, won
			4s: catch-up done
			5s: own catch-up done, open
			6s: own init done
			7s: init done, write up
			10s: stop
			13s: write cancelled
			14s: write down, release, close, background down, cache down, own cache down, returned`)
	})
}

func TestAGroupKeepsItsCachesAcrossTerms(t *testing.T) {
	bubble(t, lifecycle.Options{Rejoin: true}, func(_ *testing.T, w *world) {
		w.addGroup("g", nil, w.fullGroup)
		w.run()
		w.pass(10 * time.Second)
		w.forget()
		w.lose()
		w.pass(10 * time.Second)
		w.expect(`
			10s: lost, write cancelled
			11s: write down, won, open
			12s: catch-up done
			13s: init done, write up`)
		w.stop()
		w.ends()
	})
}

func TestAGroupThatHangsIsNamedAndKeepsTheLease(t *testing.T) {
	for name, begin := range map[string]func(*world) []string{
		"in a shutdown": func(w *world) []string { w.stop(); return nil },
		"in its own stop": func(w *world) []string {
			go w.StopGroup(w.ctx, "g") //nolint:errcheck // it cannot succeed
			return []string{`group "g" did not stop within 2m0s: still waiting for g/loop, g/setup/child`}
		},
		"after resigning": func(w *world) []string {
			wantError(w.t, w.Resign("asked"), "")
			return []string{"the term that this process resigned did not stop within 2m0s: still waiting for g/loop"}
		},
		"after a loss": func(w *world) []string { w.lose(); return []string{"lease lost"} },
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
				w.addGroup("g", nil, func(ctx context.Context, g *lifecycle.Group) error {
					lifecycle.Go(ctx, "child", idle)
					return leads(w.hang)(ctx, g)
				})
				w.run()
				w.ends(append(begin(w), "shutdown timed out waiting for g/loop")...)
				wantList(t, w.logged("Goroutine is stuck", "name"), "g/loop")
				if transcript := w.transcript(); strings.Contains(transcript, "release") {
					t.Errorf("the lease was released:\n%s", transcript)
				}
			})
		})
	}
}

func TestAGroupsStopWaitsForItsCleanups(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		var group scope.Group
		w.addGroup("g", nil, func(ctx context.Context, g *lifecycle.Group) error {
			g.Background("background", w.loop("background", time.Second))
			group = scope.GroupOf(ctx)
			group.Defer(func() { time.Sleep(time.Second); w.note("cleaned up") })
			return nil
		})
		w.run()
		w.forget()
		wantError(t, w.StopGroup(w.ctx, "g"), "")
		w.note("stopped")
		group.Defer(func() { w.note("late cleanup") })
		w.expect(`
			0s: background cancelled
			1s: background down
			2s: cleaned up, stopped, late cleanup`)
		w.stop()
		w.ends()
	})
}

func TestAGroupsStopWaitsForItsWritesAndCountsAsAShutdown(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.addGroup("g", nil, func(ctx context.Context, g *lifecycle.Group) error {
			g.Background("background", w.loop("background", 0))
			return leads(func(ctx context.Context) error {
				settled := scope.GroupOf(ctx).BeginWrite()
				<-ctx.Done()
				w.note("shutdown %v", scope.CancelledByShutdown(ctx, scope.NoRunner{}))
				time.AfterFunc(time.Second, func() { w.note("answered"); settled() })
				return nil
			})(ctx, g)
		})
		w.run()
		w.forget()
		wantError(t, w.StopGroup(w.ctx, "g"), "")
		w.expect("0s: shutdown true\n1s: answered, background down")
		w.expectGroups()
		w.stop()
		w.ends()
	})
}

func TestShutdownInterruptsAGroupThatIsStarting(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		w.run()
		w.addGroup("syncing", nil, w.fullGroup)
		w.addGroup("setting-up", nil, func(ctx context.Context, _ *lifecycle.Group) error { return sleep(ctx, time.Hour) })
		w.pass(time.Millisecond)
		w.stop()
		w.ends()
		w.expectNoErrorLogged()
		if transcript := w.transcript(); strings.Contains(transcript, " up") || !strings.Contains(transcript, "release") {
			t.Errorf("want a release and no start:\n%s", transcript)
		}
	})
}

func TestABadSetupIsRetriedAndDisturbsNoOtherGroup(t *testing.T) {
	for want, bad := range map[string]func(*lifecycle.Group) error{
		"boom":                  func(*lifecycle.Group) error { return errBoom },
		"panic: boom":           func(*lifecycle.Group) error { panic(errBoom) },
		"called runtime.Goexit": func(*lifecycle.Group) error { runtime.Goexit(); return nil },
		`cannot register write-loop "loop": duplicate name: give each goroutine its own`: func(g *lifecycle.Group) error { g.Lead("loop", idle); return nil },
	} {
		bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
			fixedAt := time.Now().Add(time.Minute)
			w.addGroup("bad", nil, func(_ context.Context, g *lifecycle.Group) error {
				if g.Lead("loop", w.loop("bad", 0)); time.Now().Before(fixedAt) {
					return bad(g)
				}
				return nil
			})
			w.addGroup("good", nil, leads(w.loop("good", 0)))
			w.run()
			w.pass(time.Minute)
			w.expectGroups("bad failed setup: its setup failed: "+want, "good leading : <nil>")
			wantError(t, w.Status().Unready, "group bad: its setup failed: "+want)
			w.pass(10 * time.Second)
			w.expect("0s: won, open, good up\n1m2.75s: bad up")
			wantError(t, w.Status().Unready, "")
			w.stop()
			w.ends()
		})
	}
}

func TestAFailureInARunningGroupFailsTheProcess(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		w.addGroup("g", nil, leads(func(context.Context) error { return errBoom }))
		w.run()
		w.ends("g/loop: boom")
	})
}

func TestMistakesInAddingAndStoppingGroups(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Lead("taken", idle)
		w.addGroup("early", nil, w.fullGroup)
		wantError(t, w.StopGroup(w.ctx, "early"), "")
		w.addGroup("g", nil, leads(w.loop("loop", time.Second)))
		w.run()
		for name, want := range map[string]string{"g": "duplicate name", "taken": "duplicate name", "": "invalid", "a/b": "no slash", "\xff": "invalid"} {
			wantContains(t, fmt.Sprint(w.Group(name, nil, w.fullGroup)), want)
		}
		wantContains(t, fmt.Sprint(w.Group("h", nil, nil)), "no setup function")
		wantContains(t, fmt.Sprint(w.StopGroup(w.ctx, "h")), "no such group")
		w.expect("0s: won, open, loop up")

		impatient, cancel := context.WithTimeout(w.ctx, time.Millisecond)
		defer cancel()
		wantContains(t, fmt.Sprint(w.StopGroup(impatient, "g")), "deadline exceeded")
		wantContains(t, fmt.Sprint(w.Group("g", nil, w.fullGroup)), "still stopping")
		w.stop()
		wantContains(t, fmt.Sprint(w.Group("late", nil, w.fullGroup)), "shutting down")
		w.ends()
	})
}

func TestAGroupCanStopItself(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		stopOwn := func(ctx context.Context, name string) error {
			err := w.StopGroup(lifecycle.Finishing(ctx), name)
			wantContains(t, fmt.Sprint(err), "cannot wait")
			return err
		}
		w.addGroup("loop", nil, leads(func(ctx context.Context) error { return stopOwn(ctx, "loop") }))
		w.addGroup("setup", nil, func(ctx context.Context, _ *lifecycle.Group) error { return stopOwn(ctx, "setup") })
		w.addGroup("condition", func(ctx context.Context, _ func(error)) error { return stopOwn(ctx, "condition") }, w.fullGroup)
		w.run()
		w.expectGroups()
		w.stop()
		w.ends()
		w.expectNoErrorLogged()
	})
}

func TestAGroupCanStopItselfWithAnyContext(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		stopOwn := func(name string) error {
			err := w.StopGroup(context.Background(), name)
			wantContains(t, fmt.Sprint(err), "pass it the group's context")
			return err
		}
		w.addGroup("loop", nil, leads(func(context.Context) error { return stopOwn("loop") }))
		w.addGroup("setup", nil, func(context.Context, *lifecycle.Group) error { return stopOwn("setup") })
		w.run()
		w.pass(2 * timeout)
		w.expectGroups()
		w.stop()
		w.ends()
	})
}

func TestStopGroupFromAPlainGoroutineOfTheGroupWaits(t *testing.T) {
	for _, drain := range []time.Duration{200 * time.Millisecond, 3 * time.Second} {
		bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
			result := make(chan error)
			w.addGroup("g", nil, leads(func(ctx context.Context) error {
				go func() { result <- w.StopGroup(context.Background(), "g") }()
				return w.unwind(ctx, "loop", drain)
			}))
			w.run()
			wantError(t, <-result, "")
			w.expectGroups()
		})
	}
}

func TestAConditionThatFlapsIsSlowedDown(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		condition := make(toggle)
		w.addGroup("g", condition.run, leads(w.loop("loop", 0)))
		w.run()
		for range 3000 {
			condition <- nil
			w.pass(10 * time.Millisecond)
			condition <- errMissing
			w.pass(10 * time.Millisecond)
		}
		if starts := strings.Count(w.transcript(), "loop up"); starts < 2 || starts > 15 {
			t.Errorf("it started %d times in a minute", starts)
		}
		if lines := len(w.logged("Group state changed")); lines > 100 {
			t.Errorf("it logged %d changes", lines)
		}
		condition <- nil
		wantContains(t, strings.Join(w.logged("Group state changed", "reason"), "\n"), "keeps changing")
		w.pass(10 * time.Second)
		w.expectGroups("g leading : <nil>")
		w.stop()
		w.ends()
	})
}

func TestResign(t *testing.T) {
	bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
		w.addGroup("g", nil, leads(func(ctx context.Context) error {
			w.note("up")
			<-ctx.Done()
			return w.job("last item", time.Second)(lifecycle.Finishing(ctx))
		}))
		w.run()
		wantError(t, w.Resign("asked"), "")
		w.pass(2 * time.Second)
		wantContains(t, fmt.Sprint(w.Resign("again")), "does not hold the lease")
		wantError(t, w.Status().Unready, "")
		w.pass(time.Hour)
		w.expect(`
			0s: won, open, up
			1s: last item done, release
			6s: won, open, up`)
		w.stop()
		w.ends()
	})
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		wantContains(t, fmt.Sprint(w.Resign("asked")), "turn rejoin on")
	})
}

func TestABlockedLogDoesNotKeepAGroupFromStopping(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.onLog = func(string) {
			if time.Since(w.began) > 0 {
				<-w.over
			}
		}
		w.addGroup("g", nil, w.fullGroup)
		w.run()
		w.pass(time.Minute)
		wantError(t, w.StopGroup(w.ctx, "g"), "")
		w.stop()
		w.ends()
	})
}

func TestABackgroundLoopThatKeepsWritingDoesNotHoldUpTheStop(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.addGroup("g", nil, func(_ context.Context, g *lifecycle.Group) error {
			g.Background("busy", func(ctx context.Context) error {
				for sleep(ctx, time.Second) == nil {
					time.AfterFunc(3*time.Second, scope.GroupOf(ctx).BeginWrite())
				}
				return nil
			})
			return nil
		})
		w.run()
		w.pass(time.Minute)
		wantError(t, w.StopGroup(w.ctx, "g"), "")
		w.stop()
		w.ends()
	})
}

func TestAConditionsChildThatHangsIsNamed(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.addGroup("g", func(ctx context.Context, _ func(error)) error {
			lifecycle.Go(ctx, "child", w.hang)
			return idle(ctx)
		}, w.fullGroup)
		w.run()
		go w.StopGroup(w.ctx, "g") //nolint:errcheck // it cannot succeed
		wantContains(t, fmt.Sprint(w.wait()), `group "g" did not stop within 2m0s: still waiting for g/condition/child`)
	})
}
