package lease

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/driver"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lifecycle"
)

var (
	plain      = Options{Profile: Kubernetes}
	withLegacy = Options{Profile: Kubernetes, LegacyConfigMap: "old", LegacyStyle: Annotation}
)

func atEachProfile(t *testing.T, test func(*testing.T, *world)) {
	for _, profile := range []Profile{Kubernetes, OpenShift, SingleNode} {
		t.Run(string(profile), func(t *testing.T) { inWorld(t, Options{Profile: profile}, test) })
	}
}

func (p *process) mustWin() lifecycle.Term {
	term, err := p.campaign()
	check.NoError(p.world.t, err)
	return term
}

// standBy campaigns in the background, and says when it won.
func (p *process) standBy() <-chan time.Time {
	won := make(chan time.Time, 1)
	go func() {
		if _, err := p.campaign(); err == nil {
			won <- time.Now()
		}
	}()
	synctest.Wait()
	return won
}

func (p *process) logging() *check.Log {
	var j check.Log
	p.ctx = j.Into(p.ctx)
	return &j
}

func (w *world) outage(f fate) { w.setFate(func(simStore, *election.Request) fate { return f }) }

func wantBetween(t *testing.T, what string, got, least, most time.Duration) {
	t.Helper()
	if got < least || got > most {
		t.Errorf("%s took %v, want %v to %v", what, got, least, most)
	}
}

func TestHandoverTakesTwoWrites(t *testing.T) {
	atEachProfile(t, func(t *testing.T, w *world) {
		a, b := w.spawn("a"), w.spawn("b")
		aLog, bLog := a.logging(), b.logging()
		term, won := a.mustWin(), b.standBy()
		time.Sleep(3*w.LeaseDuration + w.RetryPeriod/3)
		check.Equal(t, "requests beyond the first read", w.count("b read")+w.count("b watch")+w.count("b acquire"), 2)

		began := time.Now()
		check.NoError(t, term.Release(t.Context()))
		check.Equal(t, "handover", (<-won).Sub(began), 4*hop)
		w.locked(func() { check.Equal(t, "transitions", w.lease.Transitions, 1) })
		aLog.WantOnce(t, "Lease acquired")
		aLog.WantOnce(t, "Lease released")
		check.Equal(t, "lines of a leader that never waited", len(aLog.Matching("")), 2)
		if n, minutes := len(bLog.Matching(term.Identity())), int(time.Since(w.began)/time.Minute); n < 1+minutes/2 || n > 1+minutes {
			t.Errorf("the standby named the holder %d times in %d minutes", n, minutes)
		}
	})
}

func TestTakeoverAtExpiry(t *testing.T) {
	atEachProfile(t, func(t *testing.T, w *world) {
		a := w.spawn("a")
		a.mustWin()
		won := w.spawn("b").standBy()
		time.Sleep(w.RetryPeriod * 3 / 2)
		a.kill()
		var renewedAt time.Time
		w.locked(func() { renewedAt = w.lease.claimedAt })
		wantBetween(t, "the takeover", (<-won).Sub(renewedAt), w.LeaseDuration, w.LeaseDuration+5*hop)
	})
}

var outages = map[string]fate{
	"refused":      {dropped: true, err: errRefused},
	"throttled":    {dropped: true, err: errThrottled},
	"stalled":      {dropped: true},
	"answers lost": {unanswered: true},
}

func TestToleratedOutageKeepsTheTerm(t *testing.T) {
	for name, outage := range outages {
		t.Run(name, func(t *testing.T) {
			atEachProfile(t, func(t *testing.T, w *world) {
				w.watchFate = func(simStore) watchFate { return watchFate{err: errRefused} }
				term := w.spawn("a").mustWin()
				time.Sleep(w.RetryPeriod - 3*hop)
				w.outage(outage)
				time.Sleep(w.ToleratedOutage())
				w.heal()
				time.Sleep(w.LeaseDuration)
				check.NoError(t, term.Err())
			})
		})
	}
}

func TestLongOutageEndsTheTermAndRejoinIsQuick(t *testing.T) {
	for name, outage := range outages {
		t.Run(name, func(t *testing.T) {
			atEachProfile(t, func(t *testing.T, w *world) {
				a := w.spawn("a")
				log, term := a.logging(), a.mustWin()
				sent := time.Now().Add(-2 * hop)
				w.outage(outage)
				<-term.Lost()
				wantBetween(t, "the loss", time.Since(sent), w.RenewDeadline, w.RenewDeadline+hop)
				check.Equal(t, "grace", term.Grace(), w.Margin())
				time.Sleep(w.Margin())
				check.Equal(t, "grace when the margin is spent", term.Grace(), time.Second)
				log.WantOnce(t, "Lease lost")

				won := a.standBy()
				time.Sleep(2 * w.LeaseDuration)
				w.heal()
				back := time.Now()
				wantBetween(t, "the rejoin", (<-won).Sub(back), 0, w.RetryPeriod)
				check.Error(t, term.Err(), "no renewal succeeded")
				if a.Status().Identity == term.Identity() {
					t.Error("the new term has the old identity")
				}
			})
		})
	}
}

func TestNothingIsReleasedAfterALoss(t *testing.T) {
	for _, rejoins := range []bool{false, true} {
		inWorld(t, withLegacy, func(t *testing.T, w *world) {
			a := w.spawn("a")
			term := a.mustWin()
			w.outage(fate{unanswered: true})
			<-term.Lost()
			w.heal()
			w.edit(func(r *election.Record) { r.Holder = "rival" })
			check.Error(t, term.Release(t.Context()), "lost the")
			time.Sleep(time.Second)
			if rejoins {
				a.standBy()
				a.stop()
				synctest.Wait()
			}
			check.NoError(t, a.Close(t.Context()))
			check.Equal(t, "releases", w.count("a release"), 0)
		})
	}
}

func TestReleaseGivesUpAfterTheRenewDeadline(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		term, began := w.spawn("a").mustWin(), time.Now()
		w.outage(outages["refused"])
		check.Error(t, term.Release(t.Context()), "could not release the Lease ns/operator, so a successor may have to wait for it to expire: dial")
		check.Equal(t, "time", time.Since(began), w.RenewDeadline)
	})
}

func TestCloseCleansUpAfterAnInterruptedCampaign(t *testing.T) {
	for name, f := range map[string]fate{"landed": {unanswered: true}, "lands late": {there: 3 * time.Second}} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, plain, func(t *testing.T, w *world) {
				w.watchFate = func(simStore) watchFate { return watchFate{err: errRefused} }
				w.fate = func(_ simStore, req *election.Request) fate {
					return map[election.Verb]fate{election.Acquire: f}[req.Verb]
				}
				a := w.spawn("a")
				time.AfterFunc(time.Second/2, a.stop)
				_, err := a.campaign()
				check.Equal(t, "error", err, context.Canceled)
				check.NoError(t, a.Close(t.Context()))
				time.Sleep(w.LeaseDuration)
				check.Equal(t, "acquisitions", w.count("a acquire"), 1)
				check.Equal(t, "holder", w.holder(w.lease), "")
			})
		})
	}
}

func TestCampaignSaysWhatBlockedIt(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		term, b := w.spawn("a").mustWin(), w.spawn("b")
		ctx, cancel := context.WithTimeout(b.ctx, time.Second)
		defer cancel()
		_, err := b.Campaign(ctx)
		check.Error(t, err, "waiting for the Lease ns/operator: held by \""+term.Identity())
		check.Equal(t, "is the deadline", errors.Is(err, context.DeadlineExceeded), true)

		w.opts.AcquireTimeout = time.Minute
		w.outage(outages["refused"])
		w.locked(func() { w.watchFate = func(simStore) watchFate { return watchFate{err: errRefused} } })
		_, err = w.spawn("c").campaign()
		check.Error(t, err, "acquire timeout of 1m0s: waiting for the Lease ns/operator: requests for it have not succeeded: dial: connection refused")
	})
}

func TestCampaignRefusesMisuse(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		term := a.mustWin()
		_, err := a.campaign()
		check.Error(t, err, "the last term has not ended")
		check.NoError(t, a.Close(t.Context()))
		check.Error(t, term.Err(), "abandoned")
		check.Equal(t, "holder", w.holder(w.lease), term.Identity())
		_, err = a.campaign()
		check.Error(t, err, "closed")

		b := w.spawn("b")
		check.NoError(t, b.Close(t.Context()))
		check.NoError(t, b.Close(t.Context()))
		_, err = b.campaign()
		check.Error(t, err, "closed")
	})
}

func TestCampaignInheritsNoLockFromAnInterruptedOne(t *testing.T) {
	inWorld(t, withLegacy, func(t *testing.T, w *world) {
		w.fate = func(s simStore, req *election.Request) fate {
			return fate{dropped: s.lock == w.legacy && req.Verb != election.Read}
		}
		a := w.spawn("a")
		ctx, cancel := context.WithTimeout(a.ctx, 3*time.Second)
		defer cancel()
		_, err := a.Campaign(ctx)
		check.Error(t, err, "waiting for the ConfigMap ns/old")
		w.heal()
		term := a.mustWin()
		check.Equal(t, "holder", w.holder(w.lease), term.Identity())
	})
}

func TestCloseReleasesWhatAnEarlierCampaignWon(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		w.fate = func(_ simStore, req *election.Request) fate {
			return fate{unanswered: req.Verb == election.Acquire, dropped: req.Verb != election.Read && req.Base.Exists}
		}
		for range 3 {
			ctx, cancel := context.WithTimeout(a.ctx, 3*time.Second)
			_, err := a.Campaign(ctx)
			cancel()
			check.Error(t, err, "deadline exceeded")
		}
		check.Equal(t, "the Lease is held", w.holder(w.lease) != "", true)
		w.heal()
		check.NoError(t, a.Close(t.Context()))
		check.Equal(t, "holder", w.holder(w.lease), "")
	})
}

func TestEndlessConflictsAreNamed(t *testing.T) {
	inWorld(t, Options{Profile: Kubernetes, AcquireTimeout: 30 * time.Second}, func(t *testing.T, w *world) {
		w.fate = func(_ simStore, req *election.Request) fate {
			if req.Verb == election.Read {
				return fate{there: hop, back: hop}
			}
			return fate{dropped: true, err: errConflict}
		}
		a := w.spawn("a")
		log := a.logging()
		_, err := a.campaign()
		check.Error(t, err, errConflict.Error())
		if tries := w.count("a acquire"); tries > 70 || len(log.Matching("Request for the lock failed")) != tries-1 {
			t.Errorf("%d tries logged %d failures", tries, len(log.Matching("Request for the lock failed")))
		}
	})
}

func TestLeaseIsTakenFirstAndReleasedLast(t *testing.T) {
	inWorld(t, withLegacy, func(t *testing.T, w *world) {
		var order []string
		w.fate = func(s simStore, req *election.Request) fate {
			if req.Verb != election.Read {
				order = append(order, fmt.Sprint(time.Since(w.began), " ", req.Verb, " ", s.lock.name))
			}
			return fate{there: hop, back: hop}
		}
		check.NoError(t, w.spawn("a").mustWin().Release(t.Context()))
		w.locked(func() {
			check.Equal(t, "order", strings.Join(order, ", "), "2ms acquire Lease, 4ms acquire ConfigMap, 6ms release ConfigMap, 8ms release Lease")
		})
	})
}

func TestForbiddenWatchIsPolled(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		w.watchFate = func(simStore) watchFate { return watchFate{err: errForbidden} }
		term, b := w.spawn("a").mustWin(), w.spawn("b")
		log, won := b.logging(), b.standBy()
		time.Sleep(time.Hour)
		began := time.Now()
		check.NoError(t, term.Release(t.Context()))
		wantBetween(t, "the handover", (<-won).Sub(began), 0, w.RetryPeriod+6*hop)
		log.WantOnce(t, "Watching the lock is forbidden")
		if n := w.count("b watch"); n > 30 {
			t.Errorf("%d watches were tried in an hour", n)
		}
	})
}

func TestSilentWatchIsReplaced(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		term := w.spawn("a").mustWin()
		// The silent watch follows a failed one, and never delivers anything.
		fates := []watchFate{{err: errRefused}, {lag: time.Hour}, {lag: hop}}
		w.locked(func() { w.watchFate = func(simStore) watchFate { return fates[min(w.requests["b watch"], 2)] } })
		won := w.spawn("b").standBy()
		time.Sleep(2*w.LeaseDuration + w.RetryPeriod/3)
		began := time.Now()
		check.NoError(t, term.Release(t.Context()))
		check.Equal(t, "handover", (<-won).Sub(began), 4*hop)
	})
}

func TestGoroutinesStayFlatOverManyTerms(t *testing.T) {
	inWorld(t, withLegacy, func(t *testing.T, w *world) {
		a := w.spawn("a")
		terms := func(n int) (goroutines int) {
			for i := range n {
				if term := a.mustWin(); i%2 == 0 {
					check.NoError(t, term.Release(t.Context()))
				} else {
					w.outage(outages["stalled"])
					<-term.Lost()
					w.heal()
				}
			}
			time.Sleep(w.LeaseDuration)
			synctest.Wait()
			return runtime.NumGoroutine()
		}
		if before, after := terms(10), terms(1000); after > before+10 {
			t.Errorf("goroutines went from %d to %d", before, after)
		}
		a.driver.Update(func(s driver.State) { check.Equal(t, "requests remembered", s.RequestsInFlight(), 0) })
	})
}

func TestCoordinatedElectionIsReportedOnce(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		log := a.logging()
		a.mustWin()
		const warning = "Warning: the Lease has a strategy or a preferred holder"
		check.Equal(t, "warnings about an ordinary Lease", len(log.Matching(warning)), 0)

		for range 2 {
			w.locked(func() {
				edited := w.lease.Record
				edited.Object = &coordinationv1.Lease{Spec: coordinationv1.LeaseSpec{PreferredHolder: new("b")}}
				w.lease.store(edited)
			})
			time.Sleep(w.RetryPeriod)
		}
		log.WantOnce(t, warning)
	})
}
