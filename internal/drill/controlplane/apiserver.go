package controlplane

import (
	"context"
	"fmt"
	"net"
	"os/exec"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/drill/loopback"
	"github.com/stepdown/stepdown/internal/drill/process"

	utilnet "k8s.io/apimachinery/pkg/util/net"
)

// Flags that make kube-apiserver serve reads as some real clusters do.
var (
	// NoWatchCache sends every list and watch to etcd.
	NoWatchCache = []string{"--watch-cache=false"}
	// ConsistentListsFromEtcd sends consistent lists to etcd, as Kubernetes 1.30 did.
	// The feature gate cannot be turned off from 1.34 on, so an older release is emulated.
	ConsistentListsFromEtcd = []string{"--emulated-version=1.33", "--feature-gates=ConsistentListFromCache=false"}
)

// An APIServer is one kube-apiserver. All servers of a control plane have the same
// certificate, and accept the same tokens.
type APIServer struct {
	cp          *ControlPlane
	address     *net.TCPAddr
	etcdAddress string
	args        []string
	process     *process.Process
	// etcdLink is nil for the control plane's first server.
	etcdLink *loopback.Relay
}

// AddAPIServer starts another kube-apiserver on the same etcd, with more flags.
// The control plane's own client stays with the first. Put a [loopback.Relay] in
// front of the servers for a balancer. Call Stop on the result afterwards.
func (cp *ControlPlane) AddAPIServer(ctx context.Context, args ...string) (*APIServer, error) {
	address, err := loopback.FreeAddress()
	if err != nil {
		return nil, err
	}
	link, err := loopback.NewRelay(cp.etcdAddress)
	if err != nil {
		return nil, err
	}
	s := &APIServer{cp: cp, address: address, etcdAddress: link.Address(), args: args, etcdLink: link}
	if err := s.start(ctx); err != nil {
		s.Stop()
		return nil, err
	}
	return s, nil
}

// Address returns the server's host and port.
func (s *APIServer) Address() string { return s.address.String() }

// FreezeEtcd silences the server's link to etcd. The server still accepts
// connections and answers pings, but its writes hang and its watches get no events.
func (s *APIServer) FreezeEtcd() (thaw func()) { return s.etcdLink.Freeze() }

// Stop kills the server.
func (s *APIServer) Stop() {
	s.kill()
	s.etcdLink.Close()
}

func (s *APIServer) kill() {
	if s.process != nil {
		s.process.Kill()
	}
}

func (s *APIServer) start(ctx context.Context) (err error) {
	name := fmt.Sprint("kube-apiserver-", s.address.Port)
	s.process, err = s.cp.run(name, exec.Command(s.cp.programs.APIServer, append([]string{
		"--etcd-servers=http://" + s.etcdAddress,
		"--bind-address=127.0.0.1",
		"--advertise-address=127.0.0.1",
		fmt.Sprint("--secure-port=", s.address.Port),
		"--endpoint-reconciler-type=none",
		"--service-cluster-ip-range=10.0.0.0/24",
		"--tls-cert-file=" + certFile,
		"--tls-private-key-file=" + keyFile,
		"--token-auth-file=" + tokenFile,
		"--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + signingKeyFile,
		"--service-account-signing-key-file=" + signingKeyFile,
		// No controller creates the default ServiceAccount that this plugin asks of every Pod.
		"--disable-admission-plugins=ServiceAccount",
	}, s.args...)...))
	if err != nil {
		return err
	}

	cfg := s.cp.Config()
	cfg.Host = "https://" + s.Address()
	client, err := corev1client.NewForConfig(cfg)
	if err != nil {
		return err
	}
	defer utilnet.CloseIdleConnectionsFor(client.RESTClient().(*rest.RESTClient).Client.Transport)
	return s.cp.awaitReady(ctx, name, s.process, func(ctx context.Context) error {
		if err := client.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error(); err != nil {
			return err
		}
		// Readiness does not wait for the built-in namespaces.
		_, err := client.Namespaces().Get(ctx, metav1.NamespaceDefault, metav1.GetOptions{})
		return err
	})
}
