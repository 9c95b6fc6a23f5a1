//go:build e2e

package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"testing"

	"go.uber.org/goleak"
	"k8s.io/apimachinery/pkg/api/meta"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"
)

var (
	kubeconfig = flag.String("cluster", "", "The kubeconfig of the cluster to test on. There is no default.")
	image      = flag.String("image", "demo-operator:dev", "The demo operator's image, as the cluster's nodes know it.")
	base       = flag.String("manifests", "../../deploy/base", "The kustomization to install.")
)

var (
	client        kubernetes.Interface
	dynamicClient dynamic.Interface
	mapper        meta.RESTMapper

	// running ends at Ctrl-C. The current case then fails and cleans up.
	running context.Context
)

func TestMain(m *testing.M) {
	flag.Parse()
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, "e2e:", err)
		os.Exit(1)
	}
}

func run(m *testing.M) error {
	disconnect, err := connect()
	if err != nil {
		return err
	}
	// The cleanup must survive more signals. make repeats those that it gets, and
	// Ctrl-C also ends a tee that reads our output.
	signal.Ignore(syscall.SIGPIPE)
	var stop context.CancelFunc
	running, stop = signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	unregister := context.AfterFunc(running, func() {
		fmt.Fprintln(os.Stderr, "Interrupted. Cleaning up. If that is cut short, finish it with:", manualCleanup)
	})
	defer unregister()

	before := goleak.IgnoreCurrent()
	if m.Run() != 0 {
		return errors.New("some cases failed")
	}
	disconnect()
	return goleak.Find(before)
}

func connect() (disconnect func(), err error) {
	cfg, err := loadKubeconfig(*kubeconfig)
	if err != nil {
		return nil, err
	}
	cfg.QPS = -1 // A rate limiter would add to the reported times.
	httpClient, err := rest.HTTPClientFor(cfg)
	if err != nil {
		return nil, err
	}
	if client, err = kubernetes.NewForConfigAndClient(cfg, httpClient); err != nil {
		return nil, err
	}
	if dynamicClient, err = dynamic.NewForConfigAndClient(cfg, httpClient); err != nil {
		return nil, err
	}
	groups, err := restmapper.GetAPIGroupResources(client.Discovery())
	if err != nil {
		return nil, fmt.Errorf("cannot use the cluster in %s: %w", *kubeconfig, err)
	}
	mapper = restmapper.NewDiscoveryRESTMapper(groups)
	fmt.Printf("Testing %s on %s\n", *image, cfg.Host)
	return func() { utilnet.CloseIdleConnectionsFor(httpClient.Transport) }, nil
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// errorOf drops the object that a request returns.
func errorOf[T any](_ T, err error) error { return err }
