package lease

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"

	"github.com/stepdown/stepdown/internal/sleep"
)

// A coldStore sends nothing until its connection's handshakes are done.
type coldStore struct {
	store
	ready time.Time
}

func (s coldStore) do(ctx context.Context, req *request) (record, error) {
	if !sleep.For(ctx, time.Until(s.ready)) {
		return record{}, ctx.Err()
	}
	return s.store.do(ctx, req)
}

// countConnections also makes each new one take as long as handshakes says.
func (p *process) countConnections(handshakes time.Duration) *atomic.Int32 {
	var made atomic.Int32
	p.Elector.connect = func(life context.Context) (*connection, error) {
		made.Add(1)
		conn, err := p.connect(life)
		for i, s := range conn.stores {
			conn.stores[i] = coldStore{s, time.Now().Add(handshakes)}
		}
		return conn, err
	}
	return &made
}

func TestASlowServerCostsNoTermAndFewConnections(t *testing.T) {
	const ms = time.Millisecond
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
					connections, term := a.countConnections(c.handshakes), a.mustWin()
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
