package lease

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"

	"github.com/stepdown/stepdown/internal/sleep"
)

const ms = time.Millisecond

// A route says what a connection that was made at dialled does with a request.
type route func(ctx context.Context, dialled time.Time, send func() (record, error)) (record, error)

type routedStore struct {
	store
	route   route
	dialled time.Time
}

func (s routedStore) do(ctx context.Context, req *request) (record, error) {
	return s.route(ctx, s.dialled, func() (record, error) { return s.store.do(ctx, req) })
}

// routeBy returns the count of the process's connections.
func (p *process) routeBy(r route) *atomic.Int32 {
	var made atomic.Int32
	p.Elector.connect = func(life context.Context) (*connection, error) {
		made.Add(1)
		conn, err := p.connect(life)
		for i, s := range conn.stores {
			conn.stores[i] = routedStore{s, r, time.Now()}
		}
		return conn, err
	}
	return &made
}

func afterHandshakes(d time.Duration) route {
	return func(ctx context.Context, dialled time.Time, send func() (record, error)) (record, error) {
		if !sleep.For(ctx, time.Until(dialled.Add(d))) {
			return record{}, ctx.Err()
		}
		return send()
	}
}

// dropNext loses one request, and gives the rest the usual fate.
func (w *world) dropNext(v verb, usual fate) {
	dropped := false
	w.setFate(func(_ simStore, req *request) fate {
		if dropped || req.verb != v {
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
					time.Sleep(w.retry)
					w.outage(c.fate)
					time.Sleep(w.duration)

					settled := connections.Load()
					time.Sleep(5 * time.Minute)
					want(t, "connections once it has settled", connections.Load()-settled, 0)
					var failures dto.Metric
					must(t, a.metrics.renewalFailures.Write(&failures))
					want(t, "failed renewals", failures.GetCounter().GetValue(), c.timeouts)
					must(t, term.Release(t.Context()))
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
		w.dropNext(verbRenew, slow)
		time.Sleep(time.Minute)
		must(t, term.Err())
	})
}

func TestOneSlowAnswerIsForgotten(t *testing.T) {
	atEachProfile(t, func(t *testing.T, w *world) {
		term, slow := w.spawn("a").mustWin(), w.attemptTimeout()/2
		w.outage(fate{there: slow, back: hop})
		won := w.spawn("b").standBy()
		time.Sleep(slow)
		w.heal()
		time.Sleep(time.Hour + w.retry/3)

		w.dropNext(verbAcquire, fate{there: hop, back: hop})
		began := time.Now()
		must(t, term.Release(t.Context()))
		wantBetween(t, "a handover with one request lost", (<-won).Sub(began), w.patience(), w.patience()+5*hop)
	})
}

func TestTheLastChanceKeepsItsConnection(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		w.watchFate = func(simStore) watchFate { return watchFate{err: errRefused} }
		a, at := w.spawn("a"), func(d time.Duration) time.Time { return w.began.Add(d) }
		// The outage lasts from 2 s to 9.4 s, and the last chance goes out at 9.6 s.
		a.routeBy(func(ctx context.Context, dialled time.Time, send func() (record, error)) (record, error) {
			switch now := time.Now(); {
			case now.Before(at(2 * time.Second)):
			case dialled.After(at(9400 * ms)):
				return afterHandshakes(50*ms)(ctx, dialled, send)
			case now.Before(at(9400 * ms)):
				r, err := send()
				if !sleep.For(ctx, time.Until(at(9620*ms))) { // an old answer comes during the handshakes
					return record{}, ctx.Err()
				}
				return r, err
			default:
				sleep.For(ctx, 500*ms) // and old connections stay slow
			}
			return send()
		})
		term := a.mustWin()
		time.Sleep(time.Minute)
		must(t, term.Err())
	})
}

func TestAStandbyLeavesABrokenServer(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a, b := w.spawn("a"), w.spawn("b")
		a.mustWin()
		breaks := time.Now().Add(time.Minute)
		b.routeBy(func(_ context.Context, dialled time.Time, send func() (record, error)) (record, error) {
			if dialled.Before(breaks) && time.Now().After(breaks) {
				return record{}, errUnavailable
			}
			return send()
		})
		won := b.standBy()
		time.Sleep(time.Until(breaks))
		a.kill()
		time.Sleep(w.duration + 5*hop)
		want(t, "takeovers", len(won), 1)
	})
}
