package lease

import (
	"context"
	"flag"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/apirequest"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/driver"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lifecycle"
)

var (
	firstSeed = flag.Uint64("seed", 1, "seed of the first simulated schedule")
	schedules = flag.Uint64("schedules", 300, "number of simulated schedules")
)

// TestSimulation runs replicas through random faults, and then through none. The
// world checks safety throughout, and the schedule checks that the work resumes.
func TestSimulation(t *testing.T) {
	var started, passed, terms, proofs atomic.Uint64
	t.Cleanup(func() {
		t.Logf("%d schedules passed, with %d terms in all, and %d locks taken on a kubelet's report", passed.Load(), terms.Load(), proofs.Load())
	})
	parent := t
	for range runtime.GOMAXPROCS(0) {
		t.Run("worker", func(t *testing.T) {
			t.Parallel()
			for n := started.Add(1); n <= *schedules && !parent.Failed(); n = started.Add(1) {
				newTerms, newProofs := simulate(t, *firstSeed+n-1)
				terms.Add(newTerms)
				proofs.Add(newProofs)
				passed.Add(1)
			}
		})
	}
}

func simulate(t *testing.T, seed uint64) (terms, proofs uint64) {
	defer func() { // a bubble that fails does not return
		if t.Failed() {
			t.Logf("seed %d failed; repeat it with: go test ./lease -run TestSimulation -seed %[1]d -schedules 1", seed)
		}
	}()
	d := dice{rand.New(rand.NewPCG(seed, 0))}
	c := Options{Profile: oneOf(d, Kubernetes, OpenShift, SingleNode)}
	if c.LegacyStyle = oneOf(d, "", "", "", "", Annotation, ForLife); c.LegacyStyle != "" {
		c.LegacyConfigMap = "old"
	}
	inWorld(t, c, func(_ *testing.T, w *world) {
		newSchedule(w, seed, d).run()
		w.locked(func() { terms, proofs = uint64(len(w.terms)), uint64(w.provedDead) })
	})
	return terms, proofs
}

type dice struct{ *rand.Rand }

func (d dice) chance(p float64) bool { return d.Float64() < p }

func (d dice) upTo(limit time.Duration) time.Duration {
	return 1 + time.Duration(d.Int64N(int64(limit)))
}

func oneOf[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

// A schedule is one random history.
type schedule struct {
	*world
	seed uint64
	dice dice
	// flakiness is the chance of a fault in a request, outside outages.
	flakiness   float64
	stateDir    string
	pods        []*scheduledPod
	kubelets    sync.WaitGroup
	faultsEndAt time.Time

	// Guarded by the world's mutex.
	editedByHandAt time.Time
	finished       bool
}

type scheduledPod struct {
	name             string
	rejoins, inPlace bool
	// old is a release that knows only the annotation lock.
	old bool
	// watchesPods turns the kubelet's proof on.
	watchesPods bool
	// lost tells the kubelet to forget the running process.
	lost chan func()

	// Guarded by the world's mutex.
	running *process
	// alive has every process that has not exited, even if the kubelet has lost track of it.
	alive       []*process
	outage      fate
	outageUntil time.Time
}

func newSchedule(w *world, seed uint64, d dice) *schedule {
	s := &schedule{world: w, seed: seed, dice: d, flakiness: oneOf(d, 0, 0.05, 0.2, 0.5), faultsEndAt: time.Now().Add(w.LeaseDuration/2 + d.upTo(5*w.LeaseDuration/2))}
	withKubelet := d.chance(0.4)
	for _, name := range []string{"a", "b", "c", "d", "e"}[:2+d.IntN(4)] {
		p := &scheduledPod{name: name, rejoins: d.chance(0.5), inPlace: d.chance(0.2), old: w.opts.LegacyStyle == Annotation && d.chance(0.2)}
		p.watchesPods, p.lost = withKubelet && !p.old && d.chance(0.9), make(chan func())
		if p.inPlace && s.stateDir == "" {
			s.stateDir = w.t.TempDir()
		}
		s.pods = append(s.pods, p)
		w.sayf("pod %s: rejoins %v, restarts in place %v, old release %v, watches Pods %v", name, p.rejoins, p.inPlace, p.old, p.watchesPods)
	}
	w.sayf("profile %s, legacy style %q, flakiness %v", w.opts.Profile, w.opts.LegacyStyle, s.flakiness)
	w.fate, w.watchFate = s.drawFate, s.drawWatchFate
	return s
}

// diceFor depends on who asks and when, and not on the order in which goroutines
// run within an instant, which no seed controls.
func (s *schedule) diceFor(who string) dice {
	hash := fnv.New64a()
	hash.Write([]byte(who))
	return dice{rand.New(rand.NewPCG(s.seed^hash.Sum64(), uint64(time.Since(s.began))))}
}

func (s *schedule) faultsActive() bool { return time.Now().Before(s.faultsEndAt) }

// delay is of any size up to a lease duration.
func (s *schedule) delay(d dice) time.Duration {
	return d.upTo(oneOf(d, 10*hop, s.RetryPeriod, s.RetryPeriod, s.LeaseDuration))
}

func (s *schedule) drawFault(d dice) fate {
	return oneOf(d,
		fate{there: s.delay(d)},
		fate{back: s.delay(d)},
		fate{back: s.RenewDeadline - d.upTo(s.RenewDeadline/2)},
		fate{unanswered: true},
		fate{unanswered: true, there: s.delay(d), err: oneOf[error](d, nil, errReset, errUnavailable)},
		fate{dropped: true},
		fate{dropped: true, err: oneOf[error](d, errRefused, errReset, errThrottled, errUnavailable)},
	)
}

func (s *schedule) drawFate(via simStore, _ *election.Request) (f fate) {
	d := s.diceFor(via.name + via.lock.name)
	switch pod := s.pods[via.pod[0]-'a']; {
	case !s.faultsActive():
	case time.Now().Before(pod.outageUntil):
		f = pod.outage
	case d.chance(s.flakiness):
		f = s.drawFault(d)
	}
	f.there += d.upTo(2 * hop)
	f.back += d.upTo(2 * hop)
	return f
}

// drawWatchFate makes faults that can last beyond faultsEndAt, as those of a real watch can.
func (s *schedule) drawWatchFate(via simStore) watchFate {
	d := s.diceFor(via.name + via.lock.name + "watch")
	lag := d.upTo(2 * hop)
	if !s.faultsActive() || d.chance(0.5) {
		return watchFate{lag: lag}
	}
	return oneOf(d,
		watchFate{lag: s.delay(d)},
		watchFate{lag: lag, lasts: s.delay(d)},
		watchFate{lag: lag, lasts: s.delay(d), silent: true},
		watchFate{err: oneOf[error](d, errForbidden, errRefused)},
	)
}

func (s *schedule) run() {
	for _, pod := range s.pods {
		s.kubelets.Go(func() { s.keepRunning(pod) })
	}
	for time.Sleep(s.delay(s.dice)); s.faultsActive(); time.Sleep(s.delay(s.dice)) {
		s.injectFault()
	}

	// The last outages, pauses and delayed requests take a lease duration to end. Broken
	// connections, silent watches and blocked logs never do.
	time.Sleep(time.Until(s.faultsEndAt.Add(s.LeaseDuration)))
	s.sayf("all faults have ended")
	s.checkProgress()

	s.locked(func() { s.finished = true })
	var last []*process
	for _, i := range s.dice.Perm(len(s.pods)) {
		if p := s.running(s.pods[i]); p != nil && p.ctx.Err() == nil {
			last = append(last, p)
			s.sayf("%s is stopped for good", p.name)
			p.stop()
			time.Sleep(s.dice.upTo(8 * hop))
		}
	}
	s.kubelets.Wait()
	s.locked(func() {
		for _, p := range last {
			if !p.exitedCleanly {
				s.violated("%s could not exit cleanly without faults", p.name)
			}
		}
	})
}

func (s *schedule) running(pod *scheduledPod) (p *process) {
	s.locked(func() { p = pod.running })
	return p
}

// checkProgress checks that some replica is doing the work within the bound. At worst,
// a late claim has just landed for a process that is gone. A standby whose watch is
// silent sees it after one silence, and waits a lease duration. Its attempt may then go
// to a broken connection, and has to be repeated on a new one.
func (s *schedule) checkProgress() {
	s.awaitEditedClaim() // until then, the schedule itself keeps replicas from starting
	bound := s.LeaseDuration + s.MaxSilence() + s.RetryPeriod
	s.locked(func() { bound += max(0, s.longestClaim-s.LeaseDuration) })
	for limit := time.Now().Add(bound); !s.someoneWorks(); time.Sleep(min(s.RetryPeriod, time.Until(limit))) {
		if !time.Now().Before(limit) {
			s.locked(func() { s.violated("nobody is working %v after the last fault", bound) })
			return
		}
	}
}

// someoneWorks reports whether a replica is renewing its locks, and can write.
func (s *schedule) someoneWorks() bool {
	return slices.ContainsFunc(s.pods, func(pod *scheduledPod) bool {
		p := s.running(pod)
		return p != nil && p.Status().Remaining > s.Slack()-time.Second && p.mayWrite()
	})
}

func (p *process) mayWrite() bool {
	finished, err := (&guard{elector: p.Elector}).admit(p.ctx, apirequest.Info{}, &work{cancel: func(error) {}})
	if err == nil {
		finished(election.Certain)
	}
	return err == nil
}

// injectFault causes one fault, most often at the holder of the Lease.
func (s *schedule) injectFault() {
	d := s.dice
	victim := oneOf(d, s.pods...)
	if aimed, holder := d.chance(0.5), s.holder(s.lease); aimed && holder != "" {
		victim = s.pods[holder[0]-'a']
	}
	p, length, fault := s.running(victim), d.upTo(s.LeaseDuration*5/4), s.drawFault(d)
	cutOff := func(pods ...*scheduledPod) {
		s.locked(func() {
			for _, pod := range pods {
				pod.outage, pod.outageUntil = fault, time.Now().Add(length)
			}
		})
	}

	switch kind := d.IntN(13); {
	case p == nil:
	case victim.watchesPods && d.chance(0.3):
		s.injectKubeletFault(victim, p)
	case kind == 2 || victim.watchesPods && d.chance(0.3):
		s.sayf("%s is killed", p.name)
		p.kill()
	case kind < 2:
		s.sayf("%s is stopped", p.name)
		p.stop()
	case kind == 3:
		s.sayf("%s is paused for %v", p.name, length)
		until := earliest(time.Now().Add(length), s.faultsEndAt.Add(s.LeaseDuration))
		s.goroutines.Go(func() { p.pause(until) })
	case kind < 6:
		s.sayf("pod %s has an outage of %v: %v", victim.name, length, fault)
		cutOff(victim)
	case kind == 6:
		s.sayf("all pods have an outage of %v: %v", length, fault)
		cutOff(s.pods...)
	case kind == 7:
		s.sayf("%s is stopped in an outage of %v: %v", p.name, length, fault)
		cutOff(victim)
		p.stop()
	case kind == 8:
		s.sayf("the Lease gets a label")
		s.edit(func(*election.Record) {})
	case kind == 9:
		s.sayf("the log of %s blocks for good", p.name)
		p.blockLog()
	case kind < 12:
		broken := oneOf(d, fate{dropped: true}, fate{dropped: true, err: errUnavailable}, fate{dropped: true, err: errReset})
		s.sayf("the open connections of %s break for good: %v", p.name, broken)
		s.locked(func() { p.brokenConnections, p.brokenFate = p.connections, broken })
	default:
		s.editByHand(d.chance(0.5))
	}
}

// editByHand deletes or blanks the Lease by hand, as far as the guarantees allow
// that: only once, and only when every running standby has seen a claim as long as the
// present one. That includes the standbys that their kubelets have lost track of.
func (s *schedule) editByHand(deletes bool) {
	var claim time.Duration
	s.locked(func() { claim = s.lease.Duration })
	for _, pod := range s.pods {
		var alive []*process
		s.locked(func() { alive = slices.Clone(pod.alive) })
		if !pod.old && slices.ContainsFunc(alive, func(p *process) bool { return !p.hasSeenClaim(claim) }) {
			return
		}
	}
	var allowed bool
	s.locked(func() {
		if allowed = s.editedByHandAt.IsZero() && s.lease.Holder != "" && time.Now().After(s.createsUntil); allowed {
			s.editedByHandAt = time.Now()
		}
	})
	switch {
	case allowed && deletes:
		s.sayf("the Lease is deleted by hand")
		s.edit(func(r *election.Record) { *r = election.Record{} })
	case allowed:
		s.sayf("the Lease is blanked by hand")
		s.edit(func(r *election.Record) { r.Holder = "" })
	}
}

// awaitEditedClaim waits until a claim that was erased by hand would have expired. A process
// that started sooner could not know of it.
func (s *schedule) awaitEditedClaim() {
	var end time.Time
	s.locked(func() { end = s.editedByHandAt.Add(max(s.LeaseDuration, s.longestClaim)) })
	time.Sleep(time.Until(end))
}

func (p *process) hasSeenClaim(length time.Duration) (seen bool) {
	if p.pauses.Load() == 0 {
		p.driver.Update(func(s driver.State) {
			if locks := s.Locks(); len(locks) > 0 {
				view := locks[0].View()
				seen = view.EverExisted && max(view.Duration, view.DefaultDuration) >= length
			}
		})
	}
	return seen
}

// injectKubeletFault makes the Pod's status mislead. The container goes on running.
func (s *schedule) injectKubeletFault(pod *scheduledPod, p *process) {
	d, k := s.dice, s.pod(pod.name)
	switch kind := d.IntN(4); {
	case kind == 0:
		k.restartSidecar()
	case kind == 1:
		s.sayf("pod %s is deleted by force, and its name is used again", pod.name)
		s.lose(pod, p, k.replace)
	case time.Since(time.UnixMicro(p.self.AliveAt)) < lostNoSoonerThan:
	case kind == 2:
		k.invent(oneOf(d, inventions...))
	default:
		s.sayf("the node loses track of %s, and starts another container", p.name)
		invention := oneOf(d, inventions...)
		s.lose(pod, p, func() { k.invent(invention) })
	}
}

// lostNoSoonerThan is the assumption that a runtime does not lose and replace a container
// just after it has started it.
const lostNoSoonerThan = 6 * time.Second

// lose makes the kubelet forget p, if that is still the Pod's process, and then call report.
func (s *schedule) lose(pod *scheduledPod, p *process, report func()) {
	select {
	case pod.lost <- report:
		time.AfterFunc(min(s.dice.upTo(2*s.LeaseDuration), time.Until(s.faultsEndAt)), p.kill)
	default:
	}
}

// keepRunning restarts the pod's process whenever it exits, as a kubelet does.
func (s *schedule) keepRunning(pod *scheduledPod) {
	d, k := s.diceFor(pod.name), s.pod(pod.name)
	s.locked(func() {
		k.lag = func() (time.Duration, bool) {
			if d := s.diceFor(pod.name + "kubelet"); s.faultsActive() && d.chance(0.5) {
				return s.delay(d), d.chance(0.3)
			}
			return hop, false
		}
	})
	for life := 1; ; life++ {
		time.Sleep(d.upTo(oneOf(d, 4*hop, s.RetryPeriod)))
		s.awaitEditedClaim()

		p := s.newProcess(pod, life)
		s.locked(func() {
			if !s.finished {
				pod.running, pod.alive = p, append(pod.alive, p)
			}
		})
		if s.running(pod) == nil {
			return
		}
		s.sayf("%s starts", p.name)
		exited, syncTime := make(chan struct{}), d.upTo(oneOf(d, hop, hop, s.RetryPeriod/2))
		s.kubelets.Go(func() {
			defer close(exited)
			p.FreePredecessor(p.ctx)
			sleep.For(p.ctx, syncTime)
			p.exit(s.operate(p, pod.rejoins))
			p.freeStateDir()
			s.locked(func() { pod.alive = slices.DeleteFunc(pod.alive, func(other *process) bool { return other == p }) })
		})
		select {
		case report := <-pod.lost:
			report()
		case <-p.died:
			k.reportExit(d.chance(0.5))
			<-exited
		case <-exited:
			k.reportExit(d.chance(0.5))
		}
		s.locked(func() { pod.running = nil })
	}
}

func (s *schedule) newProcess(pod *scheduledPod, life int) *process {
	p := s.spawn(fmt.Sprintf("%s.%d", pod.name, life))
	p.random = func() float64 { return s.diceFor(p.name).Float64() }
	p.blockLog = p.blockableLog()
	if pod.inPlace {
		p.opts.StateDir = filepath.Join(s.stateDir, pod.name)
	}
	if pod.old {
		p.opts.LegacyConfigMap, p.locks = "", p.locks[1:]
	}
	if p.ignoresNotes = pod.old; pod.watchesPods {
		s.pod(pod.name).start(p)
	}
	return p
}

// operate is the process's main function. It returns the error of its release.
func (s *schedule) operate(p *process, rejoins bool) error {
	for {
		term, err := p.campaign()
		if err != nil {
			return nil // it was stopped
		}
		s.work(p, term)
		err = term.Release(context.Background())
		select {
		case <-term.Lost():
			s.sayf("%s: %v", p.name, err)
			s.locked(func() { s.lost[term.Identity()] = true })
		default:
			return err
		}
		if !rejoins {
			return nil
		}
	}
}

// work writes until the process is stopped or the term lost, and once more, as a
// loop that ignores its context would.
func (s *schedule) work(p *process, term lifecycle.Term) {
	d := s.diceFor(p.name + "work")
	for working := true; working; {
		select {
		case <-time.After(d.upTo(2 * s.RetryPeriod)):
		case <-term.Lost():
			working = false
		case <-p.ctx.Done():
			working = false
		}
		w := simWrite{held: d.upTo(oneOf(d, hop, s.Margin())), outcome: oneOf(d, election.Certain, election.Uncertain)}
		if s.faultsActive() && d.chance(0.2) {
			w.held, w.outcome = d.upTo(2*s.LeaseDuration), oneOf(d, election.Certain, election.Disconnected)
		}
		p.write(w)
	}
}
