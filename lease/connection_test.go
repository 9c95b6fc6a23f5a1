package lease

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/store"
)

const ms = time.Millisecond

// A route says what a connection that was made at dialled does with a request.
type route func(ctx context.Context, dialled time.Time, send func() (election.Record, error)) (election.Record, error)

type routedStore struct {
	store.Store
	route   route
	dialled time.Time
}

func (s routedStore) Do(ctx context.Context, req *election.Request) (election.Record, error) {
	return s.route(ctx, s.dialled, func() (election.Record, error) { return s.Store.Do(ctx, req) })
}

// routeBy sends the process's requests through r, and returns a counter of the
// connections that it makes.
func (p *process) routeBy(r route) *atomic.Int32 {
	var made atomic.Int32
	p.Elector.connect = func(lifetime context.Context) (*store.Connection, error) {
		made.Add(1)
		conn, err := p.connect(lifetime)
		for i, s := range conn.Stores {
			conn.Stores[i] = routedStore{s, r, time.Now()}
		}
		return conn, err
	}
	return &made
}

func afterHandshakes(d time.Duration) route {
	return func(ctx context.Context, dialled time.Time, send func() (election.Record, error)) (election.Record, error) {
		if !sleep.For(ctx, time.Until(dialled.Add(d))) {
			return election.Record{}, ctx.Err()
		}
		return send()
	}
}

// dropNext loses one request, and gives the rest the usual fate.
func (w *world) dropNext(v election.Verb, usual fate) {
	dropped := false
	w.setFate(func(_ simStore, req *election.Request) fate {
		if dropped || req.Verb != v {
			return usual
		}
		dropped = true
		return fate{dropped: true}
	})
}

func TestASlowServerCostsNoTermAndFewConnections(t *testing.T) {
	for name, c := range map[string]struct {
		fate       fate
		handshakes time.Duration
		timeouts   float64
	}{
		"far":             {fate{there: 200 * ms, back: 200 * ms}, 800 * ms, 0},
		"very far":        {fate{there: 900 * ms, back: 900 * ms}, 3600 * ms, 1},
		"slow to apply":   {fate{there: 2400 * ms, back: hop}, 0, 0},
		"slow to respond": {fate{there: hop, back: 2400 * ms}, 0, 0},
	} {
		for locks, config := range map[string]Options{"one lock": plain, "two locks": withLegacy} {
			t.Run(name+", "+locks, func(t *testing.T) {
				inWorld(t, config, func(t *testing.T, w *world) {
					a := w.spawn("a")
					connections, term := a.routeBy(afterHandshakes(c.handshakes)), a.mustWin()
					w.outage(fate{there: 1500 * ms, back: hop}) // one hiccup starts it
					time.Sleep(w.RetryPeriod)
					w.outage(c.fate)
					time.Sleep(w.LeaseDuration)

					settled := connections.Load()
					time.Sleep(5 * time.Minute)
					check.Equal(t, "connections once it has settled", connections.Load()-settled, 0)
					var failures dto.Metric
					check.NoError(t, a.metrics.renewalFailures.Write(&failures))
					check.Equal(t, "failed renewals", failures.GetCounter().GetValue(), c.timeouts)
					check.NoError(t, term.Release(t.Context()))
				})
			})
		}
	}
}

func TestOneLostRenewalOnASlowServerCostsNoTerm(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		term, slow := w.spawn("a").mustWin(), fate{there: 3 * time.Second, back: hop}
		w.outage(slow)
		time.Sleep(time.Minute)
		w.dropNext(election.Renew, slow)
		time.Sleep(time.Minute)
		check.NoError(t, term.Err())
	})
}

func TestOneSlowAnswerIsForgotten(t *testing.T) {
	atEachProfile(t, func(t *testing.T, w *world) {
		term, slow := w.spawn("a").mustWin(), w.RequestTimeout()/2
		w.outage(fate{there: slow, back: hop})
		won := w.spawn("b").standBy()
		time.Sleep(slow)
		w.heal()
		time.Sleep(time.Hour + w.RetryPeriod/3)

		w.dropNext(election.Acquire, fate{there: hop, back: hop})
		began := time.Now()
		check.NoError(t, term.Release(t.Context()))
		wantBetween(t, "a handover with one request lost", (<-won).Sub(began), w.HedgeDelay(), w.HedgeDelay()+5*hop)
	})
}

func TestTheLastAttemptKeepsItsConnection(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		w.watchFate = func(simStore) watchFate { return watchFate{err: errRefused} }
		a, at := w.spawn("a"), func(d time.Duration) time.Time { return w.began.Add(d) }
		// The outage lasts from 2 s to 9.4 s, and the last attempt goes out at 9.6 s.
		a.routeBy(func(ctx context.Context, dialled time.Time, send func() (election.Record, error)) (election.Record, error) {
			switch now := time.Now(); {
			case now.Before(at(2 * time.Second)):
			case dialled.After(at(9400 * ms)):
				return afterHandshakes(50*ms)(ctx, dialled, send)
			case now.Before(at(9400 * ms)):
				r, err := send()
				if !sleep.For(ctx, time.Until(at(9620*ms))) { // an old answer comes during the handshakes
					return election.Record{}, ctx.Err()
				}
				return r, err
			default:
				sleep.For(ctx, 500*ms) // and old connections stay slow
			}
			return send()
		})
		term := a.mustWin()
		time.Sleep(time.Minute)
		check.NoError(t, term.Err())
	})
}

func TestAStandbyLeavesABrokenServer(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a, b := w.spawn("a"), w.spawn("b")
		a.mustWin()
		breaks := time.Now().Add(time.Minute)
		b.routeBy(func(_ context.Context, dialled time.Time, send func() (election.Record, error)) (election.Record, error) {
			if dialled.Before(breaks) && time.Now().After(breaks) {
				return election.Record{}, errUnavailable
			}
			return send()
		})
		won := b.standBy()
		time.Sleep(time.Until(breaks))
		a.kill()
		time.Sleep(w.LeaseDuration + 5*hop)
		check.Equal(t, "takeovers", len(won), 1)
	})
}
