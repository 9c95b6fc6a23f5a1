package ctrlruntime

import (
	"testing"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/stepdown/stepdown"
)

// These tests fail when controller-runtime rewords one of its metrics.

func TestTheManagersRegistryHasTheLeaderGauge(t *testing.T) {
	opts := manager.Options{LeaderElection: true, LeaderElectionID: "own-server", LeaderElectionNamespace: "shop"}
	mgr, err := NewManager(&rest.Config{}, opts, stepdown.Options{})
	if err != nil {
		t.Fatal(err)
	}
	expect := func(t *testing.T, want float64) {
		t.Helper()
		families, err := metrics.Registry.Gather()
		for _, family := range families {
			for _, series := range family.GetMetric() {
				if family.GetName() == "leader_election_master_status" && series.GetLabel()[0].GetValue() == "own-server" && series.GetGauge().GetValue() == want {
					return
				}
			}
		}
		t.Errorf("the registry has no such series with the value %v (%v)", want, err)
	}
	expect(t, 0)

	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.Manager.(*adapter).leading = mgr.(*adapter).leading // a world's elector has no Lease
		w.must(w.Group("g", nil, func(manager.Manager) error { return nil }))
		close(w.win)
		w.start()
		w.expect()
		w.stopGroup("g")
		expect(t, 1)
		w.finish()
		expect(t, 0)
	})
}

func TestEveryMetricOfAControllerIsFound(t *testing.T) {
	if found := len(controllerVectors()); found != 15 {
		t.Errorf("found %d of 15 metrics", found)
	}
}
