// Command cluster keeps a throwaway control plane up on loopback, for trying
// things by hand. Ctrl-C stops it and deletes everything in it.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/test/harness"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx)
	interrupted := ctx.Err() != nil && errors.Is(err, context.Canceled)
	stop()
	if err != nil && !interrupted {
		fmt.Fprintln(os.Stderr, "cluster:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) (err error) {
	cp, err := harness.StartControlPlane(ctx, controlplane.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cp.Stop()) }()

	dir, err := os.MkdirTemp("", "stepdown-cluster-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	kubeconfig := filepath.Join(dir, "kubeconfig")
	if err := controlplane.WriteKubeconfig(kubeconfig, cp.Config(), metav1.NamespaceDefault); err != nil {
		return err
	}

	fmt.Printf(`An API server is up at %s. It has no nodes and no controllers.
To use it, in another terminal:

  export KUBECONFIG=%s

Ctrl-C stops it and deletes its data.
`, cp.Config().Host, kubeconfig)
	<-ctx.Done()
	return nil
}
