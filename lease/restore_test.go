package lease

import (
	"testing"
	"time"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
)

// backUp returns a function that puts the present Lease back, in place or as a new object.
func (w *world) backUp(recreate bool) (restore func()) {
	var old election.Record
	w.locked(func() { old = w.lease.Record })
	return func() {
		w.sayf("an old copy of the Lease is restored")
		if recreate {
			w.edit(func(r *election.Record) { *r = election.Record{} })
		}
		w.edit(func(r *election.Record) { *r = old })
	}
}

// The leader is cut off before the restore, and so goes on writing until its deadline.
func TestOldCopyOfTheLeaseIsNotTakenEarly(t *testing.T) {
	// Each case backs the Lease up, ends a's term, and returns the replica that will stand by.
	for name, endTerm := range map[string]func(w *world, backUp func()) *process{
		"its holder is dead by the kubelet's report": func(w *world, backUp func()) *process {
			a := w.contained("a")
			a.mustWin()
			time.Sleep(2 * time.Second)
			backUp()
			a.kill()
			w.pod("a").reportExit(false)
			return w.contained("c")
		},
		"its holder is dead by the state directory": func(w *world, backUp func()) *process {
			restart := w.inPlace("a")
			restart().mustWin()
			backUp()
			return restart()
		},
		"it names the standby's own earlier term": func(w *world, backUp func()) *process {
			a := w.spawn("a")
			term := a.mustWin()
			backUp()
			check.NoError(w.t, term.Release(a.ctx))
			return a
		},
		"it is released": func(w *world, backUp func()) *process {
			a := w.spawn("a")
			check.NoError(w.t, a.mustWin().Release(a.ctx))
			backUp()
			return w.spawn("c")
		},
	} {
		for how, recreate := range map[string]bool{"in place": false, "as a new object": true} {
			t.Run(name+", "+how, func(t *testing.T) {
				inWorld(t, plain, func(t *testing.T, w *world) {
					var restore func()
					standby := endTerm(w, func() { restore = w.backUp(recreate) })
					log := standby.logging()
					leader := w.spawn("b")
					leader.mustWin()
					won := standby.standBy()
					time.Sleep(time.Minute)

					w.locked(func() { leader.brokenConnections, leader.brokenFate = 1000, fate{dropped: true} })
					restore()
					began := time.Now()
					wantBetween(t, "the takeover", (<-won).Sub(began), w.LeaseDuration, w.LeaseDuration+5*hop)
					if standby.name != "a" { // a's logger dates from its first campaign
						log.WantOnce(t, "may be an old copy")
					}
				})
			})
		}
	}
}
