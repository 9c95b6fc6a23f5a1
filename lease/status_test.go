package lease

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/store"
)

func TestStatus(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a, b := w.spawn("a"), w.spawn("b")
		check.Equal(t, "before a campaign", a.Status(), Status{Lease: "ns/operator"})
		term := a.mustWin()
		id := term.Identity()
		b.standBy()
		time.Sleep(time.Second - 2*hop)
		check.Equal(t, "leader", a.Status(), Status{Lease: "ns/operator", Holder: id, Identity: id, Leading: true, Remaining: 9 * time.Second})
		if s := b.Status(); s.Holder != id || s.Leading || !strings.HasPrefix(s.Identity, "b_") {
			t.Errorf("the standby's status is %+v", s)
		}

		w.outage(outages["stalled"])
		time.Sleep(5 * time.Minute)
		check.Equal(t, "in an outage", a.Status(), Status{Lease: "ns/operator", Holder: id, Identity: id})

		go a.pause(time.Now().Add(2 * time.Second))
		time.Sleep(hop)
		check.Error(t, a.Status().Wedged, "has not answered")
	})
}

func TestStatusReportsARequestThatIgnoresItsTimeout(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a, unstick := w.spawn("a"), make(chan struct{})
		defer close(unstick)
		a.Elector.connect = func(context.Context) (*store.Connection, error) {
			return &store.Connection{Stores: []store.Store{stuckStore(unstick)}, MayUpdateLease: func(context.Context) (bool, error) { return true, nil }}, nil
		}
		a.standBy()
		time.Sleep(time.Minute)
		check.Error(t, a.Status().Wedged, "a request to read the lock has ignored its timeout")
	})
}

type stuckStore chan struct{}

func (s stuckStore) Do(context.Context, *election.Request) (election.Record, error) {
	<-s
	return election.Record{}, errReset
}
func (s stuckStore) Watch(context.Context, func(election.Record)) error { <-s; return errReset }

func TestMetrics(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a, registry := w.spawn("a"), prometheus.NewPedanticRegistry()
		registry.MustRegister(a, newElector(Options{Name: "another"}, "a"))
		wantMetrics := func(values map[string]float64) {
			t.Helper()
			families, err := registry.Gather()
			check.NoError(t, err)
			got := map[string]float64{}
			for _, family := range families {
				m := family.GetMetric()[1]
				check.Equal(t, "label", m.GetLabel()[0].GetName()+"="+m.GetLabel()[0].GetValue(), "name=operator")
				got[family.GetName()] = m.GetGauge().GetValue() + m.GetCounter().GetValue() + float64(m.GetHistogram().GetSampleCount())
			}
			for name, value := range values {
				check.Equal(t, name, got[name], value)
			}
		}

		term := a.mustWin()
		time.Sleep(5 * time.Second)
		wantMetrics(map[string]float64{"leader_election_master_status": 1, "stepdown_lease_can_campaign": 1, "stepdown_lease_terms_total": 1, "stepdown_lease_renewal_duration_seconds": 2})

		w.outage(fate{dropped: true, err: errThrottled})
		<-term.Lost()
		a.write(simWrite{})
		wantMetrics(map[string]float64{
			"leader_election_master_status": 0, "stepdown_lease_losses_total": 1,
			"stepdown_lease_renewal_failures_total": 9, "stepdown_refused_writes_total": 1,
		})
	})
}
