package lease

import (
	"context"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/fakeapi"
	"github.com/stepdown/stepdown/lease/internal/pacing"
	"github.com/stepdown/stepdown/lease/internal/store"
	"github.com/stepdown/stepdown/lifecycle"
)

// blockableLog gives the process a log that, once block is called, accepts no line until
// the world ends. Call it before the first campaign, which takes the logger from p.ctx.
func (p *process) blockableLog() (block func()) {
	var blocked atomic.Bool
	p.ctx = klog.NewContext(p.ctx, funcr.New(func(string, string) {
		if blocked.Load() {
			<-p.world.over
		}
	}, funcr.Options{}))
	return func() { blocked.Store(true) }
}

func (p *process) canCampaign() bool { return p.snapshot().canCampaign }

func TestABlockedLogHoldsUpNothing(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		first, b := w.spawn("a").mustWin(), w.spawn("b")
		b.blockableLog()()
		time.AfterFunc(time.Minute, func() { _ = first.Release(t.Context()) })
		began := time.Now()
		term := b.mustWin()
		wantBetween(t, "the campaign", time.Since(began), time.Minute, time.Minute+time.Second)

		w.outage(outages["refused"]) // each failure is logged
		time.Sleep(w.ToleratedOutage() - w.RetryPeriod)
		w.heal()
		time.Sleep(w.LeaseDuration)
		check.NoError(t, b.Status().Wedged)
		check.NoError(t, term.Release(t.Context()))
		check.Equal(t, "holder", w.holder(w.lease), "")
	})
}

func TestAfterAnUnusedTermTheStandbysTryFirst(t *testing.T) {
	for name, giveUp := range map[string]func(lifecycle.Term){
		"released":  func(term lifecycle.Term) { _ = term.Release(context.Background()) },
		"abandoned": lifecycle.Term.Abandon,
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, plain, func(t *testing.T, w *world) {
				// The standby is far away, so it would lose a fair race.
				w.fate = func(s simStore, _ *election.Request) fate {
					return fate{there: map[string]time.Duration{"a": hop, "b": 200 * ms}[s.name], back: hop}
				}
				a, b := w.spawn("a"), w.spawn("b")
				term, err := a.Campaign(a.ctx)
				check.NoError(t, err)
				bWon := b.standBy()
				time.Sleep(time.Second)
				giveUp(term)
				aWon := a.standBy()
				time.Sleep(w.LeaseDuration + time.Second)
				check.Equal(t, "terms of the standby", len(bWon), 1)
				check.Equal(t, "further terms of the replica that gave up", len(aWon), 0)

				// Once another replica has had its turn, the first competes as usual. The
				// sleep keeps the release apart from a renewal, with which it would conflict.
				time.Sleep(w.RetryPeriod / 2)
				began := time.Now()
				check.NoError(t, w.lastTerm().Release(t.Context()))
				wantBetween(t, "the next handover", (<-aWon).Sub(began), 0, 200*ms+5*hop)
			})
		})
	}
}

func TestAReplicaWithoutStandbysTriesAgainAfterAnUnusedTerm(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		term, err := a.Campaign(a.ctx)
		check.NoError(t, err)
		check.NoError(t, term.Release(t.Context()))
		began := time.Now()
		a.mustWin()
		wantBetween(t, "the next campaign", time.Since(began), w.HeadStart(), w.HeadStart()+3*hop)
	})
}

func TestALeaseThatCannotBecomeATermIsGivenBack(t *testing.T) {
	for name, fault := range map[string]func(simStore, *election.Request) fate{
		"claims land, but their answers are lost": func(_ simStore, req *election.Request) fate {
			return fate{there: hop, back: hop, unanswered: req.Verb == election.Acquire}
		},
		"writes to the legacy lock have no clear answer": func(s simStore, req *election.Request) fate {
			if s.lock == s.world.legacy && req.Verb != election.Read {
				return fate{dropped: true, err: errUnavailable}
			}
			return fate{there: hop, back: hop}
		},
		"the legacy lock cannot be written": func(s simStore, req *election.Request) fate {
			if s.lock == s.world.legacy && req.Verb != election.Read {
				return fate{dropped: true, err: errForbidden}
			}
			return fate{there: hop, back: hop}
		},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, withLegacy, func(t *testing.T, w *world) {
				w.fate = func(s simStore, req *election.Request) fate {
					if s.name == "a" {
						return fault(s, req)
					}
					return fate{there: 50 * ms, back: hop}
				}
				a := w.spawn("a")
				log := a.logging()
				a.standBy()
				time.Sleep(time.Second)
				check.Equal(t, "the Lease is taken", strings.HasPrefix(w.holder(w.lease), "a_"), true)
				won := w.spawn("b").standBy()
				time.Sleep(w.RenewDeadline + time.Second)
				check.Equal(t, "terms of the healthy replica", len(won), 1)
				log.WantOnce(t, "giving the Lease back")
			})
		})
	}
}

func TestCloseDuringATermShutsTheRunnerDown(t *testing.T) {
	for _, rejoin := range []bool{false, true} {
		inWorld(t, plain, func(t *testing.T, w *world) {
			a := w.run(lifecycle.Options{Rejoin: rejoin}, idle)
			check.NoError(t, a.Close(t.Context()))
			select {
			case err := <-a.result:
				check.Error(t, err, "closed")
			case <-time.After(time.Minute):
				t.Error("the Runner is still running")
			}
		})
	}
}

func TestCloseEndsACampaign(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		w.spawn("a").mustWin()
		waiting, starting := w.spawn("b"), w.spawn("c")
		starting.inspect = func(ctx context.Context) (pacing.Timings, error) {
			<-ctx.Done()
			return pacing.Timings{}, context.Cause(ctx)
		}
		for _, p := range []*process{waiting, starting} {
			time.AfterFunc(time.Second, func() { _ = p.Close(t.Context()) })
			began := time.Now()
			_, err := p.campaign()
			check.Error(t, err, "the elector is closed")
			check.Equal(t, "time", time.Since(began), time.Second)
		}
	})
}

func TestAStandbyThatCannotCampaignSaysSo(t *testing.T) {
	for cause, fault := range map[string]func(w *world, b *process){
		"rejects its credentials": func(_ *world, b *process) { b.reviewErr = apierrors.NewUnauthorized("revoked") },
		"not allowed to update":   func(_ *world, b *process) { b.mayNotUpdate = true },
		"reviews keep failing":    func(_ *world, b *process) { b.reviewErr = errUnavailable },
		"have failed for 15s":     func(_ *world, b *process) { b.brokenConnections, b.brokenFate = math.MaxInt, outages["stalled"] },
	} {
		t.Run(cause, func(t *testing.T) {
			inWorld(t, plain, func(t *testing.T, w *world) {
				a, b := w.spawn("a"), w.spawn("b")
				a.mustWin()
				check.Equal(t, "before its first campaign", b.canCampaign(), false)
				log := b.logging()
				b.standBy()
				time.Sleep(10*w.LeaseDuration + time.Second)
				check.Equal(t, "while healthy", b.canCampaign(), true)
				check.Equal(t, "reviews in ten lease durations", w.count("b review"), 10)
				check.Equal(t, "reviews of the leader", w.count("a review"), 0)

				w.locked(func() { fault(w, b) })
				time.Sleep(w.LeaseDuration + w.MaxSilence())
				if cause == "reviews keep failing" {
					check.Equal(t, "after one failed review", b.canCampaign(), true)
					time.Sleep(w.LeaseDuration)
				}
				check.Equal(t, "after the fault", b.canCampaign(), false)
				check.NoError(t, b.Status().Wedged)
				time.Sleep(5 * time.Minute)
				log.WantOnce(t, "cannot campaign")
				log.WantOnce(t, cause)

				w.locked(func() { b.reviewErr, b.mayNotUpdate, b.brokenConnections = nil, false, 0 })
				time.Sleep(w.LeaseDuration)
				check.Equal(t, "after the repair", b.canCampaign(), true)
				log.WantOnce(t, "can campaign again")
			})
		})
	}
}

func TestAnOutageSeesOneSlowStreamOfRetries(t *testing.T) {
	for name, outage := range map[string]fate{"refused": outages["refused"], "stalled": outages["stalled"], "unavailable": {dropped: true, err: errUnavailable}} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, plain, func(t *testing.T, w *world) {
				w.outage(outage)
				w.locked(func() { w.watchFate = func(simStore) watchFate { return watchFate{err: outage.err} } })
				won := w.spawn("a").standBy()
				time.Sleep(10 * time.Minute)
				reads, watches := w.count("a read"), w.count("a watch")+w.count("a review")
				if reads > 600*2/3 || watches > 25 {
					t.Errorf("in ten minutes there were %d reads and %d other requests", reads, watches)
				}
				w.heal()
				back := time.Now()
				wantBetween(t, "the rejoin", (<-won).Sub(back), 0, 2*time.Second)
			})
		})
	}
}

func TestALeaderFarFromItsDeadlineRetriesSlowly(t *testing.T) {
	long := Options{LeaseDuration: 10 * time.Minute, RenewDeadline: 9 * time.Minute, RetryPeriod: 2 * time.Second}
	inWorld(t, long, func(t *testing.T, w *world) {
		term := w.spawn("a").mustWin()
		w.outage(fate{dropped: true, err: errUnavailable})
		time.Sleep(time.Minute)
		before := w.count("a renew")
		time.Sleep(time.Minute)
		if sent := w.count("a renew") - before; sent < 15 || sent > 19 {
			t.Errorf("it tried %d renewals in a minute, want one about every other retry period", sent)
		}

		time.Sleep(w.ToleratedOutage() - 2*time.Minute)
		w.heal()
		time.Sleep(w.LeaseDuration)
		check.NoError(t, term.Err())
	})
}

func TestIdentityCanBeSet(t *testing.T) {
	t.Setenv(store.PodNameVariable, "pod")
	fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
		e, ctx, _ := electorOn(t, s, Options{Profile: Kubernetes, Identity: "zone-a"})
		term, err := e.Campaign(ctx)
		check.NoError(t, err)
		check.Equal(t, "length of the UUID after the name", len(strings.TrimPrefix(term.Identity(), "zone-a_")), 36)
	})
}
