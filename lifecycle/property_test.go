package lifecycle_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

// Ranks, from first up to last up.
const (
	rankServer = iota
	rankCache
	rankBackground
	rankCatchUp
	rankInit
	rankWrite
	ranks
)

// A referee judges each start, cancellation and release as it happens.
type referee struct {
	*world
	unready, live [ranks]atomic.Int32
	failures      chan string
}

func (r *referee) forbid(broken bool, format string, args ...any) {
	if broken {
		r.t.Errorf(format, args...)
	}
}

func (r *referee) expectNoneLive(from, to int, when string) {
	for rank := from; rank < to; rank++ {
		r.forbid(r.live[rank].Load() > 0, "%s while rank %d is running", when, rank)
	}
}

// actor draws a goroutine's script. Delays are whole seconds, so that many
// events fall on one instant and race.
func (r *referee) actor(random *rand.Rand, name string, rank int) func(context.Context, func(error)) error {
	delay := func() time.Duration { return time.Duration(random.IntN(2)) * time.Second }
	warmUp, drain, fails, panics := delay(), delay(), random.IntN(25) == 0, random.IntN(3) == 0
	if rank <= rankCache {
		r.unready[rank].Add(1)
	}
	return func(ctx context.Context, report func(error)) error {
		r.live[rank].Add(1)
		defer r.live[rank].Add(-1)
		r.note("%s up", name)
		defer r.note("%s down", name)
		for earlier := range rank {
			r.forbid(r.unready[earlier].Load() > 0, "%s started before rank %d was ready", name, earlier)
		}
		if rank > rankCatchUp {
			r.expectNoneLive(rankCatchUp, rank, name+" started")
		}

		if sleep(ctx, warmUp) == nil {
			switch {
			case fails:
				r.failures <- name
				if panics {
					panic(errBoom)
				}
				return errBoom
			case rank <= rankCache:
				r.unready[rank].Add(-1)
				report(nil)
			case rank == rankCatchUp || rank == rankInit:
				return nil
			}
		}
		<-ctx.Done()
		if rank < rankCatchUp {
			r.expectNoneLive(rank+1, ranks, name+" cancelled")
		}
		if rank == rankWrite {
			time.Sleep(drain)
		}
		return ctx.Err()
	}
}

func (r *referee) register(random *rand.Rand, name string) {
	plain := func(name string, rank int) loop {
		run := r.actor(random, name, rank)
		return func(ctx context.Context) error { return run(ctx, nil) }
	}
	switch random.IntN(6) {
	case 0:
		r.Serve(name, r.actor(random, name, rankServer))
	case 1:
		r.Cache(name, cache{r.actor(random, name, rankCache), plain(name+"/catch-up", rankCatchUp)})
	case 2:
		r.Background(name, plain(name, rankBackground))
	case 3:
		r.Init(name, plain(name, rankInit))
	case 4:
		r.Lead(name, plain(name, rankWrite))
	default:
		child := plain(name+"/child", rankWrite)
		r.Lead(name, lifecycle.Task(func(ctx context.Context) error { lifecycle.Go(ctx, "child", child); return nil }))
	}
}

func TestOrderHoldsUnderRandomSchedules(t *testing.T) {
	for seed := range uint64(1000) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			rejoin := random.IntN(2) == 0
			bubble(t, lifecycle.Options{Rejoin: rejoin}, func(t *testing.T, w *world) {
				r := &referee{world: w, failures: make(chan string, 1000)}
				for i := range random.IntN(10) {
					r.register(random, fmt.Sprint("g", i))
				}
				wait := time.Duration(random.IntN(2)) * time.Second
				w.onCampaign = func(ctx context.Context) error {
					r.expectNoneLive(rankCatchUp, ranks, "campaigned")
					return sleep(ctx, wait)
				}
				w.onRelease = func(context.Context) error {
					r.expectNoneLive(rankCatchUp, ranks, "released")
					return nil
				}
				for range random.IntN(3) {
					time.AfterFunc(time.Duration(random.IntN(8))*time.Second, w.lose)
				}
				stops := []func(){w.stop, func() { w.cancel(nil) }}
				time.AfterFunc(time.Duration(random.IntN(8))*time.Second, stops[random.IntN(2)])

				w.run()
				err := w.wait()
				transcript := w.transcript()
				r.expectNoneLive(0, ranks, "returned")
				r.judgeResult(err, rejoin, transcript)
				if t.Failed() {
					t.Logf("Run returned %v after:\n%s", err, transcript)
				}
			})
		})
	}
}

func (r *referee) judgeResult(err error, rejoin bool, transcript string) {
	lost := strings.Contains(transcript, "lost")
	r.forbid(strings.Contains(transcript, "abandon"), "abandoned a term with nothing stuck")
	for _, term := range r.terms {
		r.forbid(term.Err() == nil, "%s was never ended", term.identity)
	}

	var got, want []string
	if err != nil {
		for text := range strings.Lines(err.Error()) {
			name, _, _ := strings.Cut(strings.TrimSpace(text), ":")
			got = append(got, name)
		}
	}
	for len(r.failures) > 0 {
		want = append(want, <-r.failures)
	}
	if lost {
		want = append(want, errLost.Error())
	}
	for _, name := range got {
		r.forbid(!slices.Contains(want, name), "%q is blamed for nothing", name)
	}
	for _, name := range want {
		// Under rejoin a loss, and the errors that come with it, may be survived.
		r.forbid(!slices.Contains(got, name) && (!rejoin || !lost), "the error of %q is missing", name)
	}
}
