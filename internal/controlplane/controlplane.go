// Package controlplane runs a real etcd and kube-apiserver on loopback, with
// RBAC and ServiceAccount tokens. The caller supplies the programs.
package controlplane

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/loopback"
	"github.com/stepdown/stepdown/internal/process"
)

// Programs are the paths of the executables that make up a control plane.
type Programs struct {
	Etcd, APIServer string
	// ControllerManager is needed only for [Options.GarbageCollector].
	ControllerManager string
}

// Options configure a control plane. The zero value is ready for use.
type Options struct {
	// GarbageCollector also runs kube-controller-manager, with that controller
	// alone. It may become active a few seconds after Start returns.
	GarbageCollector bool
}

// A ControlPlane is a running etcd and kube-apiserver. Its processes die with
// the one that started them. Stop, StopAPIServer and StartAPIServer must not be
// called concurrently with each other.
type ControlPlane struct {
	dir       string
	programs  Programs
	etcdURL   string
	port      int
	admin     *rest.Config
	client    kubernetes.Interface
	closeIdle func()

	etcd, apiServer, controllerManager *process.Process
}

// Start returns a control plane that is ready for requests. The context bounds
// only the start; call Stop afterwards.
func Start(ctx context.Context, programs Programs, opts Options) (*ControlPlane, error) {
	dir, err := os.MkdirTemp("", "stepdown-controlplane-")
	if err != nil {
		return nil, err
	}
	cp := &ControlPlane{dir: dir, programs: programs, closeIdle: func() {}}
	if err := cp.start(ctx, opts); err != nil {
		return nil, errors.Join(err, cp.Stop())
	}
	return cp, nil
}

func (cp *ControlPlane) start(ctx context.Context, opts Options) error {
	if err := cp.startEtcd(ctx); err != nil {
		return err
	}
	address, err := loopback.FreeAddress()
	if err != nil {
		return err
	}
	cp.port = address.Port
	if err := cp.createCredentials(address.String()); err != nil {
		return err
	}
	if err := cp.StartAPIServer(ctx); err != nil {
		return err
	}
	if opts.GarbageCollector {
		return cp.startGarbageCollector()
	}
	return nil
}

// Config returns a new configuration for a cluster administrator, with no
// client-side rate limit.
func (cp *ControlPlane) Config() *rest.Config { return rest.CopyConfig(cp.admin) }

// Client returns a cluster administrator's client.
func (cp *ControlPlane) Client() kubernetes.Interface { return cp.client }

// Stop kills the control plane and deletes its data.
func (cp *ControlPlane) Stop() error {
	for _, p := range []*process.Process{cp.controllerManager, cp.apiServer, cp.etcd} {
		if p != nil {
			p.Kill()
		}
	}
	cp.closeIdle()
	return os.RemoveAll(cp.dir)
}

// StopAPIServer kills kube-apiserver and leaves etcd running.
func (cp *ControlPlane) StopAPIServer() { cp.apiServer.Kill() }

// StartAPIServer brings kube-apiserver back after StopAPIServer, at the same
// address and with the same credentials, and waits until it is ready.
func (cp *ControlPlane) StartAPIServer(ctx context.Context) (err error) {
	cp.apiServer, err = cp.run(exec.Command(cp.programs.APIServer,
		"--etcd-servers="+cp.etcdURL,
		"--bind-address=127.0.0.1",
		"--advertise-address=127.0.0.1",
		fmt.Sprintf("--secure-port=%d", cp.port),
		"--endpoint-reconciler-type=none",
		"--service-cluster-ip-range=10.0.0.0/24",
		"--tls-cert-file="+certFile,
		"--tls-private-key-file="+keyFile,
		"--token-auth-file="+tokenFile,
		"--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file="+signingKeyFile,
		"--service-account-signing-key-file="+signingKeyFile,
		// No controller creates the default ServiceAccount that this plugin asks of every Pod.
		"--disable-admission-plugins=ServiceAccount",
	))
	if err != nil {
		return err
	}
	return cp.awaitReady(ctx, cp.programs.APIServer, cp.apiServer, cp.ready)
}

// awaitReady polls a server until it is ready, and gives up if it exits.
func (cp *ControlPlane) awaitReady(ctx context.Context, program string, server *process.Process, ready func(context.Context) error) error {
	for {
		err := ready(ctx)
		if err == nil {
			return nil
		}
		select {
		case <-time.After(50 * time.Millisecond):
		case <-server.Done():
			return fmt.Errorf("%s exited:\n%s", program, cp.logTail(program))
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w (last answer: %w)", program, context.Cause(ctx), err)
		}
	}
}

func (cp *ControlPlane) ready(ctx context.Context) error {
	if err := cp.client.CoreV1().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error(); err != nil {
		return err
	}
	// Readiness does not wait for the built-in namespaces.
	_, err := cp.client.CoreV1().Namespaces().Get(ctx, metav1.NamespaceDefault, metav1.GetOptions{})
	return err
}

func (cp *ControlPlane) startGarbageCollector() (err error) {
	kubeconfig := filepath.Join(cp.dir, "kubeconfig")
	if err := WriteKubeconfig(kubeconfig, cp.admin, metav1.NamespaceDefault); err != nil {
		return err
	}
	cp.controllerManager, err = cp.run(exec.Command(cp.programs.ControllerManager,
		"--kubeconfig="+kubeconfig,
		"--controllers=garbage-collector-controller",
		"--leader-elect=false",
		"--secure-port=0",
	))
	return err
}

// run starts cmd in the control plane's directory, with a log file there. The
// empty environment hides the caller's own cluster and HTTP proxies from it.
func (cp *ControlPlane) run(cmd *exec.Cmd) (*process.Process, error) {
	log, err := os.Create(cp.logPath(cmd.Path))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Dir, cmd.Env, cmd.Stderr = cp.dir, []string{}, log
	return process.Start(cmd)
}

func (cp *ControlPlane) logPath(program string) string {
	return filepath.Join(cp.dir, filepath.Base(program)+".log")
}

func (cp *ControlPlane) logTail(program string) []byte {
	log, _ := os.ReadFile(cp.logPath(program))
	return log[max(0, len(log)-2048):]
}
