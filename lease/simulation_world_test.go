package lease

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/apirequest"
	"github.com/stepdown/stepdown/lease/internal/driver"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/pacing"
	"github.com/stepdown/stepdown/lifecycle"
)

// hop is the time from a process to the server when all is well.
const hop = time.Millisecond

// A world runs real Electors against simulated locks on a simulated network. Whatever
// a test does to them, it checks that there is only one writer at a time.
type world struct {
	t *testing.T
	pacing.Timings
	opts       Options
	began      time.Time
	goroutines sync.WaitGroup
	// over is closed when the test has finished.
	over          chan struct{}
	lease, legacy *simLock

	mu        sync.Mutex
	fate      func(simStore, *election.Request) fate
	watchFate func(simStore) watchFate
	requests  map[string]int
	// longestClaim exceeds the lease duration if slow writes have lengthened a claim.
	longestClaim time.Duration
	// createsUntil is when the last create that is on its way will arrive.
	createsUntil time.Time

	processes map[string]*process
	pods      map[string]*simPod
	// provedDead counts the claims that were ended early, on another Pod's proof.
	provedDead int
	terms      []lifecycle.Term
	// lost are the identities that may leave a lock to expire.
	lost       map[string]bool
	transcript []func() string
}

// A process is one run of a replica, from its start to its exit.
type process struct {
	*Elector
	world     *world
	name, pod string
	locks     []*simLock
	ctx       context.Context
	stop      context.CancelFunc
	// pauses is positive while the process is paused.
	pauses atomic.Int32
	// blockLog is set in a random schedule.
	blockLog func()
	// ignoresNotes makes the process leave the Lease's note in place, as older electors do.
	ignoresNotes bool
	// died is closed at diedAt.
	died chan struct{}

	// Guarded by the world's mutex.
	dead, exitedCleanly, mayNotReadPods bool
	diedAt                              time.Time
	// The process has made this many connections. The first brokenConnections of them
	// give every request brokenFate, and their watches are silent.
	connections, brokenConnections int
	brokenFate                     fate
	// These are the answer to the process's access reviews.
	mayNotUpdate bool
	reviewErr    error
}

// inWorld runs test on a fake clock, and prints the transcript if it fails.
func inWorld(t *testing.T, opts Options, test func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		opts.Namespace, opts.Name = "ns", "operator"
		w := &world{
			t: t, Timings: opts.timings(opts.Profile), opts: opts, began: time.Now(), over: make(chan struct{}),
			lease:    &simLock{name: "Lease", changed: make(chan struct{})},
			legacy:   &simLock{name: "ConfigMap", changed: make(chan struct{}), forLife: opts.LegacyStyle == ForLife},
			requests: map[string]int{}, processes: map[string]*process{}, pods: map[string]*simPod{}, lost: map[string]bool{},
		}
		w.heal()
		defer w.end()
		test(t, w)
	})
}

func (w *world) end() {
	close(w.over)
	for _, p := range w.processes {
		p.kill()
		_ = p.Close(p.ctx)
		p.freeStateDir()
	}
	w.goroutines.Wait()
	synctest.Wait()
	if w.t.Failed() {
		var text strings.Builder
		for _, line := range w.transcript {
			text.WriteString("\n" + line())
		}
		w.t.Log("transcript:", regexp.MustCompile(`(_\w{4})[\w-]{32}`).ReplaceAllString(text.String(), "$1"))
	}
}

func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

// heal makes the network perfect.
func (w *world) heal() {
	w.setFate(func(simStore, *election.Request) fate { return fate{there: hop, back: hop} })
	w.locked(func() { w.watchFate = func(simStore) watchFate { return watchFate{lag: hop} } })
}

func (w *world) setFate(f func(simStore, *election.Request) fate) { w.locked(func() { w.fate = f }) }

// say adds a line to the transcript. The line is formatted only if the test fails.
func (w *world) say(line func() string) {
	at := time.Since(w.began)
	w.transcript = append(w.transcript, func() string { return fmt.Sprintf("%9.3fs  %s", at.Seconds(), line()) })
}

func (w *world) sayf(format string, args ...any) {
	w.locked(func() { w.say(func() string { return fmt.Sprintf(format, args...) }) })
}

// violated fails the test. The caller must hold the world's mutex.
func (w *world) violated(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	w.say(func() string { return "VIOLATION: " + text })
	w.t.Error(text)
}

// spawn makes a process, which does nothing yet. Its pod is its name up to a dot.
func (w *world) spawn(name string) *process {
	p := &process{Elector: newElector(w.opts, name), world: w, name: name, died: make(chan struct{}), locks: []*simLock{w.lease, w.legacy}}
	p.pod, _, _ = strings.Cut(name, ".")
	p.ctx, p.stop = context.WithCancel(klog.NewContext(context.Background(), logr.Discard()))
	p.inspect = func(context.Context) (pacing.Timings, error) { return w.Timings, nil }
	p.Elector.connect = p.connect
	w.locked(func() { w.processes[name] = p })
	return p
}

// campaign returns an open term.
func (p *process) campaign() (lifecycle.Term, error) {
	term, err := p.Campaign(p.ctx)
	if err != nil {
		return nil, err
	}
	w := p.world
	w.sayf("%s leads as %s", p.name, term.Identity())
	// A process that was paused as it won can find its term already over.
	if term.Open(); term.Err() == nil {
		w.locked(func() {
			if !p.dead {
				w.checkEnded(len(w.terms)-1, term.Identity()+" began")
				w.terms = append(w.terms, term)
			}
		})
	}
	return term, nil
}

// kill acts like SIGKILL: no more requests leave the process.
func (p *process) kill() {
	p.world.locked(p.die)
	p.stop()
}

// die needs the world's mutex.
func (p *process) die() {
	if !p.dead {
		p.dead, p.diedAt = true, time.Now()
		close(p.died)
	}
}

// freeStateDir does what the kernel does when the process has exited.
func (p *process) freeStateDir() {
	_ = p.endPreparation(context.Background())
	p.stateDir.SimulateExit()
}

// pause acts like SIGSTOP, by holding the Elector's mutex. Requests that have been
// sent still arrive.
func (p *process) pause(until time.Time) {
	p.pauses.Add(1)
	defer p.pauses.Add(-1)
	p.driver.Update(func(driver.State) { time.Sleep(time.Until(until)) })
}

// A simWrite says what the server does with one of the program's writes.
type simWrite struct {
	// held is how long the write takes, for example in a webhook.
	held time.Duration
	// outcome is Certain if the sender gets the answer, and Uncertain if it gets a 5xx just
	// before the write lands. With Disconnected, it loses its connection at once.
	outcome election.Outcome
}

// write sends a guarded write, unless the guard refuses it. The server hears of no
// cancellation, but gives up on the write at its deadline. Even then the write may still
// be on its way to etcd.
func (p *process) write(fate simWrite) {
	w := p.world
	admitted := make(chan struct{})
	defer func() { // a write that waits for a longer claim does not hold up its loop
		select {
		case <-admitted:
		case <-time.After(hop):
		}
	}()
	w.goroutines.Go(func() {
		sent := &work{cancel: func(error) {}}
		if fate.outcome != election.Disconnected {
			sent.status = http.StatusOK // only a 429 is told apart
		}
		finished, err := (&guard{elector: p.Elector}).admit(p.ctx, apirequest.Info{}, sent)
		if close(admitted); err != nil {
			return
		}
		if fate.held >= sent.timeout && fate.outcome == election.Certain {
			fate.outcome = election.Uncertain // a 504
		}
		// finished waits if the process is paused, and the server does not.
		finish := func() { w.goroutines.Go(func() { finished(fate.outcome) }) }
		if fate.outcome == election.Disconnected {
			finish()
		}
		time.Sleep(min(fate.held, sent.timeout))
		if fate.outcome == election.Uncertain {
			finish()
		}
		if fate.outcome != election.Certain {
			time.Sleep(election.UncertainWriteWait - 1)
		}
		w.locked(func() { w.checkWrite(p, sent.term) })
		if fate.outcome == election.Certain {
			finish()
		}
	})
}

// checkWrite checks a write of the given term, which is landing now.
func (w *world) checkWrite(p *process, term lifecycle.Term) {
	switch last := len(w.terms) - 1; {
	case p.dead && (p.opts.StateDir != "" || p.opts.WatchHolderPod || !slices.Contains(w.terms, term)):
		// A proof of death gives its writes only the quiet period. And the term of a process
		// that died as it won was not recorded.
	case last < 0:
		w.violated("a write of %s landed before any term", term.Identity())
	case w.terms[last] != term:
		w.violated("a write of %s landed in the term of %s", term.Identity(), w.terms[last].Identity())
	}
}

func (w *world) owner(identity string) *process {
	name, _, _ := strings.Cut(identity, "_")
	return w.processes[name]
}

// checkEnded asks the term with the given index, as soon as its process can run,
// whether it may still write.
func (w *world) checkEnded(index int, when string) {
	if index < 0 {
		return
	}
	term := w.terms[index]
	w.goroutines.Go(func() {
		err := term.Err()
		w.locked(func() {
			if err == nil && !w.owner(term.Identity()).dead {
				w.violated("%s could still write when %s", term.Identity(), when)
			}
		})
	})
}

// checkClaim checks that a write which has replaced the claim on a lock had the
// right to do so.
func (w *world) checkClaim(s simStore, req *election.Request) {
	l, holder := s.lock, s.lock.claimed.Holder
	if s.exitedCleanly && req.Claim.Holder != "" && req.Verb != election.Shorten && !w.lost[req.Sender] {
		w.violated("%s took the %s after its clean exit", req.Sender, l.name)
	}
	owner := w.owner(holder)
	if req.Verb == election.Shorten && !w.owner(req.Claim.Holder).dead {
		w.violated("%s shortened the claim of %s, which is alive", s.name, req.Claim.Holder)
	}
	if owner == nil || holder == req.Claim.Holder {
		return
	}
	if last := len(w.terms) - 1; last >= 0 && w.terms[last].Identity() == holder {
		w.checkEnded(last, fmt.Sprintf("%s came to %s the %s", req.Sender, req.Verb, l.name))
	}
	switch early := time.Until(l.claimedAt.Add(l.claimed.Duration)); {
	case early <= 0 || owner == s.process:
	case !owner.dead:
		w.violated("%s came to %s the %s of %s %v early", s.name, req.Verb, l.name, holder, early)
	case time.Since(owner.diedAt) < election.UncertainWriteWait:
		w.violated("%s came to %s the %s of %s only %v after its death", s.name, req.Verb, l.name, holder, time.Since(owner.diedAt))
	case owner.pod != s.pod:
		w.provedDead++
	}
}

// checkDeadline checks that a term has ended one renew deadline after its last claim
// on l landed. A leader that goes on for longer rarely overlaps with its successor in
// a simulation, but it uses up the margin for clock drift and for writes in flight.
func (w *world) checkDeadline(l *simLock, holder string) {
	if l.deadline != nil {
		l.deadline.Stop()
	}
	l.deadline = time.AfterFunc(w.RenewDeadline, func() {
		w.locked(func() {
			if last := len(w.terms) - 1; last >= 0 && w.terms[last].Identity() == holder && !w.owner(holder).dead {
				w.checkEnded(last, fmt.Sprintf("its last claim on the %s was a renew deadline old", l.name))
			}
		})
	})
}

// exit closes the Elector. If that and the release went well, no lock may name
// the process, unless by a term that was lost.
func (p *process) exit(released error) {
	w, err := p.world, errors.Join(released, p.Close(context.Background()))
	w.sayf("%s exits with %v", p.name, err)
	w.locked(func() {
		p.exitedCleanly = err == nil && !p.dead
		// Where a successor can prove the exit, the last writes get only the quiet period.
		if p.opts.StateDir != "" || p.opts.WatchHolderPod {
			p.die()
		}
		for _, l := range p.locks {
			if p.exitedCleanly && w.owner(l.Holder) == p && !w.lost[l.Holder] {
				w.violated("%s exited cleanly and left the %s held", l.Holder, l.name)
			}
		}
	})
}

// edit changes the Lease as a person with kubectl would.
func (w *world) edit(change func(*election.Record)) {
	w.locked(func() {
		r := w.lease.Record
		change(&r)
		w.lease.store(r)
	})
}

func (w *world) lastTerm() (term lifecycle.Term) {
	w.locked(func() { term = w.terms[len(w.terms)-1] })
	return term
}

func (w *world) holder(l *simLock) (holder string) {
	w.locked(func() { holder = l.Holder })
	return holder
}

func (w *world) count(request string) (n int) {
	w.locked(func() { n = w.requests[request] })
	return n
}
