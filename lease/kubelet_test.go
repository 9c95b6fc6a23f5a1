package lease

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/stepdown/stepdown/internal/handover"
	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
)

const inDoubt = "Cannot tell from the holder's Pod"

// contained returns a process that runs in a new container of its Pod.
func (w *world) contained(name string) *process {
	p := w.spawn(name)
	return w.pod(p.pod).start(p)
}

// delayReports makes the kubelet's reports from now on that late.
func (k *simPod) delayReports(delay time.Duration) {
	k.world.locked(func() { k.lag = func() (time.Duration, bool) { return delay, false } })
}

// blindToPods makes the Pod watches that the processes of a Pod open from now on fall
// silent after their first event, so that they cannot correct what they have published.
func (w *world) blindToPods(pod string) {
	w.locked(func() {
		w.watchFate = func(via simStore) watchFate {
			if via.pod == pod && via.lock.name == "Pod" {
				return watchFate{lasts: hop, silent: true}
			}
			return watchFate{lag: hop}
		}
	})
}

// keepsLeading lets the standbys do their worst. The world fails the test if one takes the Lease.
func (w *world) keepsLeading(p *process) {
	time.Sleep(2 * w.LeaseDuration)
	check.Equal(w.t, p.name+" is leading", p.Status().Leading, true)
}

func takesOverOnTheReport(t *testing.T, w *world) {
	a, b := w.contained("a"), w.contained("b")
	log, notices := b.logging(), b.notices()
	dead := a.mustWin().Identity()
	time.Sleep(time.Second)
	won := b.standBy()
	time.Sleep(3*w.LeaseDuration + w.RetryPeriod/3)
	check.Equal(t, "requests for the two Pods", w.count("b get pod")+w.count("b watch pod"), 4)

	a.kill()
	time.Sleep(time.Second)
	w.pod("a").reportExit(true)
	reported := time.Now()
	wantBetween(t, "the takeover", (<-won).Sub(reported), quiet, quiet+6*hop)
	wantPredecessor(t, <-notices, dead, handover.ProvedDead, handover.LastRenewal)
	time.Sleep(time.Second)
	log.WantOnce(t, "container has exited")
	check.Equal(t, "doubts", len(log.Matching(inDoubt)), 0)
}

func TestTakeoverOnTheKubeletsReport(t *testing.T) {
	atEachProfile(t, takesOverOnTheReport)
	withEachLock(t, takesOverOnTheReport)
}

func TestHolderThatDiesSoonAfterItWins(t *testing.T) {
	inWorld(t, Options{Profile: SingleNode}, func(t *testing.T, w *world) {
		w.pod("a").delayReports(2 * time.Second)
		a, b, c := w.contained("a"), w.contained("b"), w.contained("c")
		a.mustWin()
		won := b.standBy()
		// a learns its container only after its win, and long before its next renewal.
		time.Sleep(2*time.Second + 10*hop)
		w.pod("a").delayReports(0)
		a.kill()
		w.pod("a").reportExit(false)
		began := time.Now()
		wantBetween(t, "the first takeover", (<-won).Sub(began), quiet, quiet+6*hop)

		// b never renews, and c starts only after b's container has been restarted.
		b.kill()
		w.pod("b").reportExit(false)
		w.contained("b.2")
		began = time.Now()
		c.mustWin()
		wantBetween(t, "the second takeover", time.Since(began), quiet, quiet+10*hop)
	})
}

func TestProofOutlastsThePodAndTheRestart(t *testing.T) {
	inWorld(t, Options{Profile: SingleNode}, func(t *testing.T, w *world) {
		restart := w.inPlace("a")
		w.pod("a").start(restart()).mustWin()
		won := w.contained("b").standBy()
		time.Sleep(2 * time.Second)

		next, began := restart(), time.Now()
		w.pod("a").reportExit(false)
		time.Sleep(quiet / 2)
		next.FreePredecessor(next.ctx)
		w.pod("a").replace()
		wantBetween(t, "the takeover", (<-won).Sub(began), quiet, quiet+6*hop)
	})
}

// The holder cannot see its Pod in these cases, so the standby alone has to get them right.
func TestMisleadingStatusIsNoProof(t *testing.T) {
	replacementExits := func(k *simPod) {
		k.start(k.world.spawn("a.2")).kill()
		time.Sleep(time.Second)
		k.reportExit(false)
	}
	for name, c := range map[string]struct {
		mislead func(*simPod)
		reason  string
	}{
		"the kubelet has lost the container":   {func(k *simPod) { k.invent(inventions[0]) }, "neither as running"},
		"the runtime has lost the container":   {func(k *simPod) { k.invent(inventions[1]) }, "lost track"},
		"the runtime has guessed at an exit":   {func(k *simPod) { k.invent(inventions[3]) }, "exit code 255"},
		"gVisor cannot wait for the container": {func(k *simPod) { k.invent(inventions[4]) }, "exit code 128"},
		"the runtime has no exit code":         {func(k *simPod) { k.invent(inventions[5]) }, "exit code -1"},
		"a higher restart count":               {func(k *simPod) { k.invent(inventions[2]) }, "neither as running"},
		"a forced deletion":                    {(*simPod).replace, "has been deleted"},
		"the exit of a second container": {func(k *simPod) {
			k.invent(inventions[0])
			replacementExits(k)
		}, "neither as running"},
		"an exit in a Pod of the same name": {func(k *simPod) {
			id := k.known.Status.ContainerStatuses[1].ContainerID
			k.replace()
			k.invent(func(s *corev1.ContainerStatus) { s.ContainerID = id })
			k.reportExit(false)
		}, "another UID"},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, Options{Profile: SingleNode}, func(t *testing.T, w *world) {
				w.blindToPods("a")
				a, b := w.contained("a"), w.contained("b")
				log := b.logging()
				a.mustWin()
				b.standBy()
				time.Sleep(10 * time.Second)
				w.pod("a").restartSidecar()
				time.Sleep(time.Second)
				c.mislead(w.pod("a"))
				w.keepsLeading(a)
				log.WantOnce(t, c.reason)
			})
		})
	}
}

// A holder that learns about its Pod only now must not adopt the container that it finds.
func TestHolderDoesNotNameALaterContainer(t *testing.T) {
	for name, c := range map[string]struct {
		after time.Duration
		lose  func(*simPod)
	}{
		"in its own Pod":            {lostNoSoonerThan, func(k *simPod) { k.invent(inventions[0]) }},
		"in a Pod of the same name": {hop, (*simPod).replace},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, Options{Profile: SingleNode}, func(t *testing.T, w *world) {
				w.blindToPods("a")
				a := w.contained("a")
				log := a.logging()
				time.Sleep(c.after)
				c.lose(w.pod("a"))
				later := w.contained("a.2")
				time.Sleep(hop)
				a.mustWin()
				w.contained("b").standBy()
				time.Sleep(2 * time.Second)
				later.kill()
				w.pod("a").reportExit(false)
				w.keepsLeading(a)
				log.WantOnce(t, "cannot follow this container")
			})
		})
	}
}

// After a restart the status still shows the previous container as running, and the new
// holder publishes that ID. If the node's clock is set back meanwhile, the previous
// container even seems to have outlived the holder's start.
func TestStaleStatusAfterARestart(t *testing.T) {
	for name, c := range map[string]struct {
		blind, restartShown  bool
		setBack, leadsBefore time.Duration
	}{
		"it finished before the holder started": {blind: true},
		"the holder has renewed since":          {blind: true, setBack: 2 * time.Second, leadsBefore: 2 * time.Minute},
		"the holder's own container is shown":   {blind: true, setBack: 2 * time.Second, restartShown: true},
		"the holder withdraws the ID in time":   {setBack: 2 * time.Second},
		"the holder corrects the ID":            {restartShown: true},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, Options{Profile: SingleNode}, func(t *testing.T, w *world) {
				if c.blind {
					w.blindToPods("a")
				}
				k := w.pod("a")
				w.contained("a.1").kill()
				time.Sleep(10*time.Second + 100*hop)
				k.delayReports(c.leadsBefore + 2*time.Second)
				k.report(mainContainer, "a.1 has exited", func(s *corev1.ContainerStatus) { exited(s, "Error", time.Now().Add(c.setBack)) })
				if !c.restartShown {
					k.delayReports(time.Hour)
				}
				time.Sleep(hop)
				if c.restartShown {
					w.locked(func() { k.stored = k.sent }) // the two reports arrive as one
				}
				a := w.contained("a.2")
				a.mustWin()
				won := w.contained("b").standBy()
				time.Sleep(time.Second)
				w.locked(func() { check.Equal(t, "the published container", w.lease.Note.Container.ID, "container-a3") })
				w.keepsLeading(a)

				if !c.blind && c.restartShown {
					a.kill()
					k.delayReports(0)
					k.reportExit(false)
					began := time.Now()
					wantBetween(t, "the takeover", (<-won).Sub(began), quiet, quiet+6*hop)
				}
			})
		})
	}
}

func TestStandbyInDoubtWaitsForExpiryAndSaysWhyOnce(t *testing.T) {
	for reason, prepare := range map[string]func(w *world, a, b *process){
		"grant get and watch on pods": func(_ *world, _, b *process) { b.mayNotReadPods = true },
		"cannot be watched": func(w *world, _, _ *process) {
			w.setFate(func(via simStore, _ *election.Request) fate {
				return fate{there: hop, back: hop, dropped: via.pod == "b" && via.lock.name == "Pod"}
			})
		},
		"does not name its container": func(_ *world, a, _ *process) { a.self = &election.Container{} },
		"left by an earlier holder": func(w *world, a, _ *process) {
			earlier := w.contained("c")
			earlier.mustWin()
			time.Sleep(2 * time.Second)
			earlier.kill()
			w.pod("c").reportExit(false)
			a.self, a.ignoresNotes = nil, true
		},
	} {
		t.Run(reason, func(t *testing.T) {
			inWorld(t, plain, func(t *testing.T, w *world) {
				a, b := w.contained("a"), w.contained("b")
				log := b.logging()
				prepare(w, a, b)
				a.mustWin()
				time.Sleep(time.Second)
				won := b.standBy()
				time.Sleep(time.Hour + time.Second)
				if n := w.count("b get pod"); n > 50 && b.mayNotReadPods {
					t.Errorf("the standby read Pods %d times in an hour", n)
				}
				a.kill()
				w.pod("a").reportExit(false)
				began := time.Now()
				wantBetween(t, "the takeover", (<-won).Sub(began), w.LeaseDuration-w.RetryPeriod, w.LeaseDuration+5*hop)
				if doubts := log.Matching(inDoubt); len(doubts) != 1 || !strings.Contains(doubts[0], reason) {
					t.Errorf("want one doubt, with its reason: %q", doubts)
				}
			})
		})
	}
}

func TestTakeoverDespiteTroubleWithThePodWatch(t *testing.T) {
	for name, c := range map[string]struct {
		before, after func(w *world, b *process)
		takes         func(w *world) time.Duration
	}{
		"it is silent": {
			func(w *world, _ *process) { w.blindToPods("b") },
			func(*world, *process) {},
			func(w *world) time.Duration { return w.MaxSilence() + quiet },
		},
		"it is forbidden for a moment": {
			func(w *world, b *process) { w.locked(func() { b.mayNotReadPods = true }) },
			func(w *world, b *process) { w.locked(func() { b.mayNotReadPods = false }) },
			func(*world) time.Duration { return quiet },
		},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, Options{Profile: SingleNode}, func(t *testing.T, w *world) {
				a, b := w.contained("a"), w.contained("b")
				log := b.logging()
				a.mustWin()
				time.Sleep(time.Second)
				c.before(w, b)
				won := b.standBy()
				time.Sleep(2 * time.Second)
				c.after(w, b)
				time.Sleep(2 * time.Second)

				a.kill()
				w.pod("a").reportExit(false)
				began := time.Now()
				wantBetween(t, "the takeover", (<-won).Sub(began), quiet, c.takes(w)+6*hop)
				check.Equal(t, "doubts", len(log.Matching(inDoubt)), 0)
			})
		})
	}
}

func TestWinBeforeTheKubeletsFirstReportGivesNoWarning(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		w.pod("a").delayReports(2 * time.Second)
		a := w.contained("a")
		log := a.logging()
		a.mustWin()
		time.Sleep(time.Minute)
		check.Equal(t, "warnings", len(log.Matching("Warning")), 0)
	})
}

func TestPodWatchComesBackAfterAnOutage(t *testing.T) {
	inWorld(t, Options{Profile: SingleNode}, func(t *testing.T, w *world) {
		w.locked(func() {
			w.watchFate = func(simStore) watchFate { return watchFate{lag: hop, lasts: 100 * time.Second} }
		})
		a := w.contained("a")
		a.mustWin()
		won := w.contained("b").standBy()
		time.Sleep(90 * time.Second)
		w.outage(outages["refused"])
		time.Sleep(time.Minute)
		w.heal()
		time.Sleep(w.RetryPeriod)

		a.kill()
		w.pod("a").reportExit(false)
		began := time.Now()
		wantBetween(t, "the takeover", (<-won).Sub(began), quiet, quiet+6*hop)
	})
}
