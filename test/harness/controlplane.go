package harness

import (
	"context"
	"os"

	"github.com/stepdown/stepdown/internal/controlplane"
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
	err = announce(os.Stderr, "Building etcd", func() (err error) {
		programs.Etcd, err = build(ctx, "test/cmd/etcd", false)
		return err
	})
	if err != nil {
		return nil, err
	}
	err = announce(os.Stderr, "Starting etcd and kube-apiserver", func() (err error) {
		cp, err = controlplane.Start(ctx, programs, opts)
		return err
	})
	return cp, err
}
