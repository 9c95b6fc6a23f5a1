package lifecycle_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

// A groupReferee judges the runs of the groups of one name.
type groupReferee struct {
	*world
	name string
	// delays come in whole seconds, so that many events fall on one instant and race.
	sync, catchUp, drain time.Duration

	// The counts of running goroutines. writing is shared by all groups.
	caches, backgrounds, loops atomic.Int32
	writing                    *atomic.Int32
}

func (r *groupReferee) forbid(broken bool, what string) {
	if broken {
		r.t.Errorf("%v: group %s %s", time.Since(r.began), r.name, what)
	}
}

func (r *groupReferee) setup(_ context.Context, g *lifecycle.Group) error {
	r.forbid(r.caches.Load()+r.backgrounds.Load()+r.loops.Load() > 0, "was set up while its last run was going on")
	var synced atomic.Bool
	var caughtUpIn atomic.Value
	g.Cache("cache", cache{func(ctx context.Context, report func(error)) error {
		r.caches.Add(1)
		defer r.caches.Add(-1)
		if sleep(ctx, r.sync) == nil {
			synced.Store(true)
			report(nil)
		}
		<-ctx.Done()
		r.forbid(r.backgrounds.Load()+r.loops.Load() > 0, "stopped its cache under its loops")
		return nil
	}, func(ctx context.Context) error {
		r.forbid(!synced.Load(), "caught up before it had synced")
		if err := sleep(ctx, r.catchUp); err != nil {
			return err
		}
		term, _ := lifecycle.Leading(ctx)
		caughtUpIn.Store(term)
		return nil
	}})
	g.Background("background", func(ctx context.Context) error {
		r.backgrounds.Add(1)
		defer r.backgrounds.Add(-1)
		r.forbid(!synced.Load(), "started its background loop before it had synced")
		<-ctx.Done()
		r.forbid(r.loops.Load() > 0, "stopped its background loop under its write loop")
		return nil
	})
	g.Lead("loop", func(ctx context.Context) error {
		r.forbid(r.loops.Add(1) > 1, "has two write loops")
		defer r.loops.Add(-1)
		r.writing.Add(1)
		defer r.writing.Add(-1)
		term, _ := lifecycle.Leading(ctx)
		r.forbid(caughtUpIn.Load() != term, "writes without having caught up in this term")
		<-ctx.Done()
		time.Sleep(r.drain)
		return nil
	})
	return nil
}

// The bubble fails the test if any goroutine is left behind.
func TestGroupsKeepTheOrderUnderRandomSchedules(t *testing.T) {
	for seed := range uint64(300) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 1))
			seconds := func(n int) time.Duration { return time.Duration(random.IntN(n)) * time.Second }
			bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
				var writing atomic.Int32
				noneWriting := func(when string) {
					if writing.Load() > 0 {
						t.Errorf("%v: %s while a group was writing", time.Since(w.began), when)
					}
				}
				wait := seconds(2)
				w.onCampaign = func(ctx context.Context) error { noneWriting("campaigned"); return sleep(ctx, wait) }
				w.onRelease = func(context.Context) error { noneWriting("released"); return nil }

				var events sync.WaitGroup
				sometimes := func(times int, do func()) {
					for range random.IntN(times + 1) {
						after := seconds(25)
						events.Go(func() { time.Sleep(after); do() })
					}
				}
				for n := range 3 {
					r := &groupReferee{world: w, name: fmt.Sprint("g", n), sync: seconds(2), catchUp: seconds(2), drain: seconds(3), writing: &writing}
					var while lifecycle.Condition
					if period := seconds(6); period > time.Second {
						while = func(ctx context.Context, report func(error)) error {
							for i := 0; ; i++ {
								report([]error{nil, errMissing}[i%2])
								if err := sleep(ctx, period); err != nil {
									return err
								}
							}
						}
					}
					// Errors are expected below: the schedule pays no heed to what exists.
					add := func() { _ = w.Group(r.name, while, r.setup) }
					if random.IntN(2) == 0 {
						add()
					}
					sometimes(5, add)
					sometimes(3, func() { _ = w.StopGroup(w.ctx, r.name) })
				}
				sometimes(4, w.lose)
				sometimes(2, func() { _ = w.Resign("asked") })
				time.AfterFunc(seconds(25), w.stop)

				w.run()
				// A loss that meets the shutdown is the only excuse for an error.
				if err := w.wait(); err != nil && err.Error() != errLost.Error() {
					t.Errorf("Run returned %v", err)
				}
				events.Wait()
				if status := w.Status(); len(status.Goroutines) > 0 {
					t.Errorf("left behind: %v", status.Goroutines)
				}
				if transcript := w.transcript(); t.Failed() || strings.Contains(transcript, "abandon") {
					t.Errorf("transcript:\n%s", transcript)
				}
			})
		})
	}
}
