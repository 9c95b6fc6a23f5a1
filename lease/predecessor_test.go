package lease

import (
	"context"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/handover"
	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/fakeapi"
)

// notices returns what the process's later campaigns tell a Runner.
func (p *process) notices() <-chan scope.Notice {
	notices := make(chan scope.Notice, 1)
	p.ctx = scope.With(p.ctx, listener{won: func(n scope.Notice) { notices <- n }})
	return notices
}

func wantPredecessor(t *testing.T, got scope.Notice, holder string, cause handover.Cause, from handover.Mark) {
	t.Helper()
	check.Equal(t, "the predecessor", got.Predecessor, handover.Predecessor{Holder: holder, Cause: cause, GapFrom: from, GapStart: got.GapStart})
}

func TestPredecessorOfAStandby(t *testing.T) {
	for name, opts := range map[string]Options{"one lock": plain, "two locks": withLegacy} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, opts, func(t *testing.T, w *world) {
				a, b, c := w.spawn("a"), w.spawn("b"), w.spawn("c")
				ofA, ofB, ofC := a.notices(), b.notices(), c.notices()
				first := a.mustWin()
				check.Equal(t, "the first predecessor", (<-ofA).Predecessor, handover.Predecessor{Cause: handover.FirstElection})

				b.standBy()
				time.Sleep(w.RetryPeriod * 3 / 2)
				releasedAt := time.Now()
				check.NoError(t, first.Release(t.Context()))
				got := <-ofB
				wantPredecessor(t, got, first.Identity(), handover.Released, handover.Release)
				wantBetween(t, "seeing the release", got.GapStart.Sub(releasedAt), hop, 4*hop)

				c.standBy()
				time.Sleep(w.RetryPeriod * 3 / 2)
				second := b.Status().Identity
				b.kill()
				got = <-ofC
				wantPredecessor(t, got, second, handover.Expired, handover.LastRenewal)
				wantBetween(t, "the gap", time.Since(got.GapStart), w.LeaseDuration, w.LeaseDuration+10*hop)
			})
		})
	}
}

func TestPredecessorAfterARestartAndARejoin(t *testing.T) {
	opts := plain
	opts.StateDir = t.TempDir()
	inWorld(t, opts, func(t *testing.T, w *world) {
		a := w.spawn("a.0")
		dead := a.mustWin().Identity()
		a.kill()
		a.stateDir.SimulateExit()

		a = w.spawn("a.1")
		notices, term := a.notices(), a.mustWin()
		defer a.stateDir.SimulateExit()
		wantPredecessor(t, <-notices, dead, handover.ProvedDead, handover.FirstRead)

		term.Open()
		term.Abandon()
		a.mustWin()
		wantPredecessor(t, <-notices, term.Identity(), handover.Rejoined, handover.LastRenewal)
	})
}

func TestPredecessorInALeaseThatOthersWrote(t *testing.T) {
	held := coordinationv1.LeaseSpec{HolderIdentity: new("x"), LeaseDurationSeconds: new(int32(15))}
	released := func(transitions int32) coordinationv1.LeaseSpec {
		return coordinationv1.LeaseSpec{LeaseDurationSeconds: new(int32(1)), LeaseTransitions: &transitions, RenewTime: &metav1.MicroTime{Time: time.Unix(1, 0)}}
	}
	long := strings.Repeat("x", 128)
	for name, c := range map[string]struct {
		specs  []coordinationv1.LeaseSpec
		holder string
		cause  handover.Cause
		from   handover.Mark
	}{
		"never used":             {[]coordinationv1.LeaseSpec{{}}, "", handover.FirstElection, ""},
		"released before a read": {[]coordinationv1.LeaseSpec{released(0)}, "", handover.Released, handover.FirstRead},
		"never seen to renew":    {[]coordinationv1.LeaseSpec{held}, "x", handover.Expired, handover.FirstRead},
		"a holder was missed":    {[]coordinationv1.LeaseSpec{held, released(1)}, "", handover.Released, handover.Release},
		"erased":                 {[]coordinationv1.LeaseSpec{held, {}}, "x", handover.Cleared, handover.Clearing},
		"a long holder":          {[]coordinationv1.LeaseSpec{{HolderIdentity: new(long + "y")}}, long + "... (129 bytes)", handover.Expired, handover.FirstRead},
	} {
		t.Run(name, func(t *testing.T) {
			fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
				s.Put(leasePath, &coordinationv1.Lease{Spec: c.specs[0]})
				for _, spec := range c.specs[1:] {
					time.AfterFunc(time.Second, func() { s.Put(leasePath, &coordinationv1.Lease{Spec: spec}) })
				}
				e, ctx, _ := electorOn(t, s, plain)
				var got scope.Notice
				_, err := e.Campaign(scope.With(ctx, listener{won: func(n scope.Notice) { got = n }}))
				check.NoError(t, err)
				wantPredecessor(t, got, c.holder, c.cause, c.from)

				time.Sleep(time.Second)
				got.RecordEvent("the report")
				time.Sleep(time.Second) // Events that are made at one instant get the same name
				check.NoError(t, e.Close(context.Background()))
				check.Equal(t, "the Event was recorded", strings.Contains(strings.Join(s.EventMessages(), "\n"), "LeaderHandover Lease the report"), true)
			})
		})
	}
}

// A listener stands in for the Runner, and hears of each win.
type listener struct {
	scope.NoRunner
	won func(scope.Notice)
}

func (l listener) Won(n scope.Notice) { l.won(n) }
