package harness

import (
	"context"
	"os"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/loopback"
)

// StartControlPlane finds or fetches the programs, and starts a control plane.
// It reports slow steps on standard error. Call Stop afterwards.
//
// etcd is built from its Go module. kube-apiserver is taken from the directory
// in KUBEBUILDER_ASSETS, else from PATH, else from conda-forge through
// micromamba, mamba or conda, else from setup-envtest. What is built or fetched
// is kept in [CacheDir].
func StartControlPlane(ctx context.Context, opts controlplane.Options) (cp *controlplane.ControlPlane, err error) {
	var programs controlplane.Programs
	if programs.APIServer, err = locate(ctx, "kube-apiserver", os.Stderr); err != nil {
		return nil, err
	}
	if opts.GarbageCollector {
		if programs.ControllerManager, err = locate(ctx, "kube-controller-manager", os.Stderr); err != nil {
			return nil, err
		}
	}
	if programs.Etcd, err = buildEtcd(ctx, os.Stderr); err != nil {
		return nil, err
	}
	err = announce(os.Stderr, "Starting etcd and kube-apiserver", func() (err error) {
		cp, err = controlplane.Start(ctx, programs, opts)
		return err
	})
	return cp, err
}

// PrivateControlPlane starts a control plane for one test, which may then stop or
// restore it. Pass it to [On].
func PrivateControlPlane(t T, opts controlplane.Options) *controlplane.ControlPlane {
	t.Helper()
	cp, err := StartControlPlane(t.Context(), opts)
	if err != nil {
		t.Fatalf("%v", err)
	}
	t.Cleanup(func() {
		if err := cp.Stop(); err != nil {
			t.Errorf("%v", err)
		}
	})
	return cp
}

// AddAPIServer starts another API server with these flags, for the rest of the
// test. It returns the server, and a balancer that sends connections to it. The
// replicas that are added from now on go through that balancer.
func (s *Scenario) AddAPIServer(args ...string) (*controlplane.APIServer, *loopback.Relay) {
	s.t.Helper()
	server, err := s.ControlPlane.AddAPIServer(s.Context(), args...)
	s.Must(err)
	s.t.Cleanup(server.Stop)
	balancer, err := loopback.NewRelay(server.Address())
	s.Must(err)
	s.t.Cleanup(balancer.Close)
	s.Account.Host = "https://" + balancer.Address()
	return server, balancer
}
