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
	must(p.world.t, err)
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

func (p *process) logging() *journal {
	var j journal
	p.ctx = j.into(p.ctx)
	return &j
}

func (w *world) outage(f fate) { w.setFate(func(simStore, *request) fate { return f }) }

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
		time.Sleep(3*w.duration + w.retry/3)
		want(t, "requests beyond the first read", w.count("b read")+w.count("b watch")+w.count("b acquire"), 2)

		began := time.Now()
		must(t, term.Release(t.Context()))
		want(t, "handover", (<-won).Sub(began), 4*hop)
		w.locked(func() { want(t, "transitions", w.lease.transitions, 1) })
		aLog.wantOnce(t, "Lease acquired")
		aLog.wantOnce(t, "Lease released")
		want(t, "lines of a leader that never waited", len(aLog.matching("")), 2)
		if n, minutes := len(bLog.matching(term.Identity())), int(time.Since(w.began)/time.Minute); n < 1+minutes/2 || n > 1+minutes {
			t.Errorf("the standby named the holder %d times in %d minutes", n, minutes)
		}
	})
}

func TestTakeoverAtExpiry(t *testing.T) {
	atEachProfile(t, func(t *testing.T, w *world) {
		a := w.spawn("a")
		a.mustWin()
		won := w.spawn("b").standBy()
		time.Sleep(w.retry * 3 / 2)
		a.kill()
		var renewedAt time.Time
		w.locked(func() { renewedAt = w.lease.claimedAt })
		wantBetween(t, "the takeover", (<-won).Sub(renewedAt), w.duration, w.duration+5*hop)
	})
}

func TestRestartInPlace(t *testing.T) {
	c := withLegacy
	c.StateDir = t.TempDir()
	inWorld(t, c, func(t *testing.T, w *world) {
		for life := range 3 {
			p, began := w.spawn(fmt.Sprint("a.", life)), time.Now()
			p.mustWin()
			wantBetween(t, "the campaign", time.Since(began), 0, 6*hop)
			p.kill()
			p.releaseStateDir()
		}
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
				time.Sleep(w.retry - 3*hop)
				w.outage(outage)
				time.Sleep(w.tolerated())
				w.heal()
				time.Sleep(w.duration)
				must(t, term.Err())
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
				wantBetween(t, "the loss", time.Since(sent), w.renewDeadline, w.renewDeadline+hop)
				want(t, "grace", term.Grace(), w.margin())
				time.Sleep(w.margin())
				want(t, "grace when the margin is spent", term.Grace(), time.Second)
				log.wantOnce(t, "Lease lost")

				won := a.standBy()
				time.Sleep(2 * w.duration)
				w.heal()
				back := time.Now()
				wantBetween(t, "the rejoin", (<-won).Sub(back), 0, w.retry)
				wantError(t, term.Err(), "no renewal succeeded")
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
			w.edit(func(r *record) { r.holder = "rival" })
			wantError(t, term.Release(t.Context()), "lost the")
			time.Sleep(time.Second)
			if rejoins {
				a.standBy()
				a.stop()
				synctest.Wait()
			}
			must(t, a.Close(t.Context()))
			want(t, "releases", w.count("a release"), 0)
		})
	}
}

func TestReleaseGivesUpAfterTheRenewDeadline(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		term, began := w.spawn("a").mustWin(), time.Now()
		w.outage(outages["refused"])
		wantError(t, term.Release(t.Context()), "could not free the Lease ns/operator, so a successor may have to wait for it to expire: dial")
		want(t, "time", time.Since(began), w.renewDeadline)
	})
}

func TestCloseSettlesAnInterruptedCampaign(t *testing.T) {
	for name, f := range map[string]fate{"landed": {unanswered: true}, "lands late": {there: 3 * time.Second}} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, plain, func(t *testing.T, w *world) {
				w.watchFate = func(simStore) watchFate { return watchFate{err: errRefused} }
				w.fate = func(_ simStore, req *request) fate { return map[verb]fate{verbAcquire: f}[req.verb] }
				a := w.spawn("a")
				time.AfterFunc(time.Second/2, a.stop)
				_, err := a.campaign()
				want(t, "error", err, context.Canceled)
				must(t, a.Close(t.Context()))
				time.Sleep(w.duration)
				want(t, "acquisitions", w.count("a acquire"), 1)
				want(t, "holder", w.holder(w.lease), "")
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
		wantError(t, err, "waiting for the Lease ns/operator: held by \""+term.Identity())
		want(t, "is the deadline", errors.Is(err, context.DeadlineExceeded), true)

		w.opts.AcquireTimeout = time.Minute
		w.outage(outages["refused"])
		w.locked(func() { w.watchFate = func(simStore) watchFate { return watchFate{err: errRefused} } })
		_, err = w.spawn("c").campaign()
		wantError(t, err, "acquire timeout of 1m0s: waiting for the Lease ns/operator: requests for it have not succeeded: dial: connection refused")
	})
}

func TestCampaignRefusesMisuse(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		term := a.mustWin()
		_, err := a.campaign()
		wantError(t, err, "the last term has not ended")
		must(t, a.Close(t.Context()))
		wantError(t, term.Err(), "abandoned")
		want(t, "holder", w.holder(w.lease), term.Identity())
		_, err = a.campaign()
		wantError(t, err, "closed")

		b := w.spawn("b")
		must(t, b.Close(t.Context()))
		must(t, b.Close(t.Context()))
		_, err = b.campaign()
		wantError(t, err, "closed")
	})
}

func TestCampaignInheritsNoLockFromAnInterruptedOne(t *testing.T) {
	inWorld(t, withLegacy, func(t *testing.T, w *world) {
		w.fate = func(s simStore, req *request) fate {
			return fate{dropped: s.lock == w.legacy && req.verb != verbRead}
		}
		a := w.spawn("a")
		ctx, cancel := context.WithTimeout(a.ctx, 3*time.Second)
		defer cancel()
		_, err := a.Campaign(ctx)
		wantError(t, err, "waiting for the ConfigMap ns/old")
		w.heal()
		term := a.mustWin()
		want(t, "holder", w.holder(w.lease), term.Identity())
	})
}

func TestCloseReleasesWhatAnEarlierCampaignWon(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		w.fate = func(_ simStore, req *request) fate {
			return fate{unanswered: req.verb == verbAcquire, dropped: req.verb != verbRead && req.base.exists}
		}
		for range 3 {
			ctx, cancel := context.WithTimeout(a.ctx, 3*time.Second)
			_, err := a.Campaign(ctx)
			cancel()
			wantError(t, err, "deadline exceeded")
		}
		want(t, "the Lease is held", w.holder(w.lease) != "", true)
		w.heal()
		must(t, a.Close(t.Context()))
		want(t, "holder", w.holder(w.lease), "")
	})
}

func TestEndlessConflictsAreNamed(t *testing.T) {
	inWorld(t, Options{Profile: Kubernetes, AcquireTimeout: 30 * time.Second}, func(t *testing.T, w *world) {
		w.fate = func(_ simStore, req *request) fate {
			if req.verb == verbRead {
				return fate{there: hop, back: hop}
			}
			return fate{dropped: true, err: errConflict}
		}
		a := w.spawn("a")
		log := a.logging()
		_, err := a.campaign()
		wantError(t, err, errConflict.Error())
		if tries := w.count("a acquire"); tries > 70 || len(log.matching("Request for the lock failed")) != tries-1 {
			t.Errorf("%d tries logged %d failures", tries, len(log.matching("Request for the lock failed")))
		}
	})
}

func TestLeaseIsTakenFirstAndReleasedLast(t *testing.T) {
	inWorld(t, withLegacy, func(t *testing.T, w *world) {
		var order []string
		w.fate = func(s simStore, req *request) fate {
			if req.verb != verbRead {
				order = append(order, fmt.Sprint(time.Since(w.began), " ", req.verb, " ", s.lock.name))
			}
			return fate{there: hop, back: hop}
		}
		must(t, w.spawn("a").mustWin().Release(t.Context()))
		w.locked(func() {
			want(t, "order", strings.Join(order, ", "), "2ms acquire Lease, 4ms acquire ConfigMap, 6ms release ConfigMap, 8ms release Lease")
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
		must(t, term.Release(t.Context()))
		wantBetween(t, "the handover", (<-won).Sub(began), 0, w.retry+6*hop)
		log.wantOnce(t, "Watching the lock is forbidden")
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
		time.Sleep(2*w.duration + w.retry/3)
		began := time.Now()
		must(t, term.Release(t.Context()))
		want(t, "handover", (<-won).Sub(began), 4*hop)
	})
}

func TestGoroutinesStayFlatOverManyTerms(t *testing.T) {
	inWorld(t, withLegacy, func(t *testing.T, w *world) {
		a := w.spawn("a")
		terms := func(n int) (goroutines int) {
			for i := range n {
				if term := a.mustWin(); i%2 == 0 {
					must(t, term.Release(t.Context()))
				} else {
					w.outage(outages["stalled"])
					<-term.Lost()
					w.heal()
				}
			}
			time.Sleep(w.duration)
			synctest.Wait()
			return runtime.NumGoroutine()
		}
		if before, after := terms(10), terms(1000); after > before+10 {
			t.Errorf("goroutines went from %d to %d", before, after)
		}
		a.update(func(time.Time) {
			want(t, "identities remembered", len(a.ended), maxIdentities)
			want(t, "requests remembered", len(a.inFlight), 0)
		})
	})
}
