package lease

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

func TestStatus(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a, b := w.spawn("a"), w.spawn("b")
		want(t, "before a campaign", a.Status(), Status{Lease: "ns/operator"})
		term := a.mustWin()
		id := term.Identity()
		b.standBy()
		time.Sleep(time.Second - 2*hop)
		want(t, "leader", a.Status(), Status{Lease: "ns/operator", Holder: id, Identity: id, Leading: true, Remaining: 9 * time.Second})
		if s := b.Status(); s.Holder != id || s.Leading || !strings.HasPrefix(s.Identity, "b_") {
			t.Errorf("the standby's status is %+v", s)
		}

		w.outage(outages["stalled"])
		time.Sleep(5 * time.Minute)
		want(t, "in an outage", a.Status(), Status{Lease: "ns/operator", Holder: id, Identity: id})

		go a.pause(time.Now().Add(2 * time.Second))
		time.Sleep(hop)
		wantError(t, a.Status().Wedged, "has not answered")
	})
}

func TestStatusReportsARequestThatIgnoresItsTimeout(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a, unstick := w.spawn("a"), make(chan struct{})
		defer close(unstick)
		a.Elector.connect = func(context.Context) (*connection, error) {
			return &connection{stores: []store{stuckStore(unstick)}}, nil
		}
		a.standBy()
		time.Sleep(time.Minute)
		wantError(t, a.Status().Wedged, "a request to read the lock has ignored its timeout")
	})
}

type stuckStore chan struct{}

func (s stuckStore) do(context.Context, *request) (record, error) { <-s; return record{}, errReset }
func (s stuckStore) watch(context.Context, func(record)) error    { <-s; return errReset }

func TestMetrics(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a, registry := w.spawn("a"), prometheus.NewPedanticRegistry()
		registry.MustRegister(a, newElector(Options{Name: "another"}, "a"))
		wantMetrics := func(values map[string]float64) {
			t.Helper()
			families, err := registry.Gather()
			must(t, err)
			got := map[string]float64{}
			for _, family := range families {
				m := family.GetMetric()[1]
				want(t, "label", m.GetLabel()[0].GetName()+"="+m.GetLabel()[0].GetValue(), "name=operator")
				got[family.GetName()] = m.GetGauge().GetValue() + m.GetCounter().GetValue() + float64(m.GetHistogram().GetSampleCount())
			}
			for name, value := range values {
				want(t, name, got[name], value)
			}
		}

		term := a.mustWin()
		time.Sleep(5 * time.Second)
		wantMetrics(map[string]float64{"leader_election_master_status": 1, "stepdown_lease_terms_total": 1, "stepdown_lease_renewal_duration_seconds": 2})

		w.outage(fate{dropped: true, err: errThrottled})
		<-term.Lost()
		a.write(term, 0)
		wantMetrics(map[string]float64{
			"leader_election_master_status": 0, "stepdown_lease_losses_total": 1,
			"stepdown_lease_renewal_failures_total": 9, "stepdown_refused_writes_total": 1,
		})
	})
}
