// Package controlplane runs a real etcd and kube-apiserver on loopback, with
// RBAC and ServiceAccount tokens, for tests, benchmarks and demos.
//
// etcd is built from its Go module. kube-apiserver is taken from the directory
// in KUBEBUILDER_ASSETS, else from PATH, else from conda-forge through
// micromamba, mamba or conda, else from setup-envtest. What is built or fetched
// is kept in the stepdown directory under [os.UserCacheDir].
package controlplane

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/test/internal/child"
	"github.com/stepdown/stepdown/test/internal/gobuild"
	"github.com/stepdown/stepdown/test/internal/loopback"
)

// Options configure a control plane. The zero value is ready for use.
type Options struct {
	// Progress is told about slow steps, such as a fetch. Nil means standard error.
	Progress io.Writer
	// GarbageCollector also runs kube-controller-manager, with that controller
	// alone. It may become active a few seconds after Start returns.
	GarbageCollector bool
}

// A ControlPlane is a running etcd and kube-apiserver. Its processes die with
// the one that started them. Stop, StopAPIServer and StartAPIServer must not be
// called concurrently with each other.
type ControlPlane struct {
	dir           string
	apiServerPath string
	etcdURL       string
	port          int
	admin         *rest.Config
	client        kubernetes.Interface
	closeIdle     func()

	etcd, apiServer, controllerManager *child.Process
}

// Start returns a control plane that is ready for requests. The context bounds
// only the start; call Stop afterwards.
func Start(ctx context.Context, opts Options) (*ControlPlane, error) {
	if opts.Progress == nil {
		opts.Progress = os.Stderr
	}
	dir, err := os.MkdirTemp("", "stepdown-controlplane-")
	if err != nil {
		return nil, err
	}
	cp := &ControlPlane{dir: dir, closeIdle: func() {}}
	if err := cp.start(ctx, opts); err != nil {
		return nil, errors.Join(err, cp.Stop())
	}
	return cp, nil
}

func (cp *ControlPlane) start(ctx context.Context, opts Options) (err error) {
	if cp.apiServerPath, err = locate(ctx, "kube-apiserver", opts.Progress); err != nil {
		return err
	}
	if err := announce(opts.Progress, "Building and starting etcd", func() error { return cp.startEtcd(ctx) }); err != nil {
		return err
	}
	l, err := loopback.Listen()
	if err != nil {
		return err
	}
	cp.port = l.Addr().(*net.TCPAddr).Port
	if err := errors.Join(cp.createCredentials(l.Addr().String()), l.Close()); err != nil {
		return err
	}
	if err := announce(opts.Progress, "Starting kube-apiserver", func() error { return cp.StartAPIServer(ctx) }); err != nil {
		return err
	}
	if opts.GarbageCollector {
		return cp.startGarbageCollector(ctx, opts.Progress)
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
	for _, p := range []*child.Process{cp.controllerManager, cp.apiServer, cp.etcd} {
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
	cp.apiServer, err = cp.run(exec.Command(cp.apiServerPath,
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
	for {
		err := cp.ready(ctx)
		if err == nil {
			return nil
		}
		select {
		case <-time.After(100 * time.Millisecond):
		case <-cp.apiServer.Done():
			return fmt.Errorf("kube-apiserver exited:\n%s", cp.logTail(cp.apiServerPath))
		case <-ctx.Done():
			return fmt.Errorf("waiting for kube-apiserver: %w (last answer: %w)", context.Cause(ctx), err)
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

func (cp *ControlPlane) startEtcd(ctx context.Context) error {
	path, err := gobuild.Build(ctx, "test/controlplane/etcd", false)
	if err != nil {
		return err
	}
	output, input, err := os.Pipe()
	if err != nil {
		return err
	}
	defer output.Close()
	cmd := exec.Command(path)
	cmd.Stdout = input
	cp.etcd, err = cp.run(cmd)
	if err := errors.Join(err, input.Close()); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, cp.etcd.Kill)()
	line, err := bufio.NewReader(output).ReadString('\n')
	if err != nil {
		return errors.Join(context.Cause(ctx), fmt.Errorf("etcd exited:\n%s", cp.logTail(path)))
	}
	cp.etcdURL = strings.TrimSpace(line)
	return nil
}

func (cp *ControlPlane) startGarbageCollector(ctx context.Context, progress io.Writer) error {
	path, err := locate(ctx, "kube-controller-manager", progress)
	if err != nil {
		return err
	}
	kubeconfig := filepath.Join(cp.dir, "kubeconfig")
	if err := WriteKubeconfig(kubeconfig, cp.admin, metav1.NamespaceDefault); err != nil {
		return err
	}
	cp.controllerManager, err = cp.run(exec.Command(path,
		"--kubeconfig="+kubeconfig,
		"--controllers=garbage-collector-controller",
		"--leader-elect=false",
		"--secure-port=0",
	))
	return err
}

// run starts cmd in the control plane's directory, with a log file there. The
// empty environment hides the caller's own cluster and HTTP proxies from it.
func (cp *ControlPlane) run(cmd *exec.Cmd) (*child.Process, error) {
	log, err := os.Create(cp.logPath(cmd.Path))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Dir, cmd.Env, cmd.Stderr = cp.dir, []string{}, log
	return child.Start(cmd)
}

func (cp *ControlPlane) logPath(program string) string {
	return filepath.Join(cp.dir, filepath.Base(program)+".log")
}

func (cp *ControlPlane) logTail(program string) []byte {
	log, _ := os.ReadFile(cp.logPath(program))
	return log[max(0, len(log)-2048):]
}
