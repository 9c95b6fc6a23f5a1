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

	"github.com/stepdown/stepdown/internal/drill/loopback"
	"github.com/stepdown/stepdown/internal/drill/process"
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
	// APIServerArgs are more flags for kube-apiserver.
	APIServerArgs []string
}

// A ControlPlane is a running etcd and kube-apiserver. Its processes die with
// the one that started them. The methods that stop or restart them must not be
// called concurrently with each other.
type ControlPlane struct {
	dir         string
	programs    Programs
	etcdAddress string
	admin       *rest.Config
	client      kubernetes.Interface
	closeIdle   func()

	etcd, controllerManager *process.Process
	apiServer               *APIServer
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
	etcd, etcdErr := loopback.FreeAddress()
	address, err := loopback.FreeAddress()
	if err := errors.Join(etcdErr, err); err != nil {
		return err
	}
	cp.etcdAddress = etcd.String()
	cp.apiServer = &APIServer{cp: cp, address: address, etcdAddress: cp.etcdAddress, args: opts.APIServerArgs}
	if err := cp.startEtcd(ctx); err != nil {
		return err
	}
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

// Programs returns the executables that it runs.
func (cp *ControlPlane) Programs() Programs { return cp.programs }

// Client returns a cluster administrator's client.
func (cp *ControlPlane) Client() kubernetes.Interface { return cp.client }

// Stop kills the control plane and deletes its data.
func (cp *ControlPlane) Stop() error {
	if cp.apiServer != nil {
		cp.apiServer.kill()
	}
	for _, p := range []*process.Process{cp.controllerManager, cp.etcd} {
		if p != nil {
			p.Kill()
		}
	}
	cp.closeIdle()
	return os.RemoveAll(cp.dir)
}

// StopAPIServer kills the first kube-apiserver and leaves etcd running.
func (cp *ControlPlane) StopAPIServer() { cp.apiServer.kill() }

// StartAPIServer brings it back after StopAPIServer, at the same address and with
// the same credentials, and waits until it is ready.
func (cp *ControlPlane) StartAPIServer(ctx context.Context) error { return cp.apiServer.start(ctx) }

// Address returns the host and port of the first kube-apiserver.
func (cp *ControlPlane) Address() string { return cp.apiServer.Address() }

// awaitReady polls a server until it is ready, and gives up if it exits.
func (cp *ControlPlane) awaitReady(ctx context.Context, name string, server *process.Process, ready func(context.Context) error) error {
	for {
		err := ready(ctx)
		if err == nil {
			return nil
		}
		select {
		case <-time.After(50 * time.Millisecond):
		case <-server.Done():
			return fmt.Errorf("%s exited:\n%s", name, cp.logTail(name))
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w (last answer: %w)", name, context.Cause(ctx), err)
		}
	}
}

func (cp *ControlPlane) startGarbageCollector() (err error) {
	kubeconfig := filepath.Join(cp.dir, "kubeconfig")
	if err := WriteKubeconfig(kubeconfig, cp.admin, metav1.NamespaceDefault); err != nil {
		return err
	}
	cp.controllerManager, err = cp.run("kube-controller-manager", exec.Command(cp.programs.ControllerManager,
		"--kubeconfig="+kubeconfig,
		"--controllers=garbage-collector-controller",
		"--leader-elect=false",
		"--secure-port=0",
	))
	return err
}

// run starts cmd in the control plane's directory, with the log file of name. The
// empty environment hides the caller's own cluster and HTTP proxies from it.
func (cp *ControlPlane) run(name string, cmd *exec.Cmd) (*process.Process, error) {
	log, err := os.Create(cp.logPath(name))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Dir, cmd.Env, cmd.Stderr = cp.dir, []string{}, log
	return process.Start(cmd)
}

func (cp *ControlPlane) logPath(name string) string { return filepath.Join(cp.dir, name+".log") }

func (cp *ControlPlane) logTail(name string) []byte {
	log, _ := os.ReadFile(cp.logPath(name))
	return log[max(0, len(log)-2048):]
}
