// Package replica runs an operator as a real process, the way a kubelet would,
// and follows its log.
package replica

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/test/controlplane"
	"github.com/stepdown/stepdown/test/internal/child"
)

// A Spec says what to run.
type Spec struct {
	Program Program
	// Pod is the value of POD_NAME.
	Pod string
	// Config and Namespace make up the kubeconfig that KUBECONFIG names. If
	// Config is nil, the process is given none.
	Config    *rest.Config
	Namespace string
	Args      []string
	// Env is added to the environment, of which nothing is inherited, so that a
	// replica can never find the caller's own cluster.
	Env []string
}

// A Replica is a started process. It dies with the process that started it.
type Replica struct {
	pod     string
	home    string
	process *child.Process
	log     *log
}

// Start builds the program if need be, and starts it. Call Close afterwards.
func Start(ctx context.Context, spec Spec) (_ *Replica, err error) {
	path, err := spec.Program.Build(ctx)
	if err != nil {
		return nil, err
	}
	r := &Replica{pod: spec.Pod, log: &log{grew: make(chan struct{})}}
	if r.home, err = os.MkdirTemp("", "stepdown-replica-"); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = os.RemoveAll(r.home)
		}
	}()

	cmd := exec.Command(path, spec.Args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = r.home, r.log, r.log
	// By default the race detector sleeps for a second before every exit.
	cmd.Env = []string{"HOME=" + r.home, "POD_NAME=" + spec.Pod, "GORACE=atexit_sleep_ms=0"}
	if spec.Config != nil {
		kubeconfig := filepath.Join(r.home, "kubeconfig")
		if err := controlplane.WriteKubeconfig(kubeconfig, spec.Config, spec.Namespace); err != nil {
			return nil, err
		}
		cmd.Env = append(cmd.Env, "KUBECONFIG="+kubeconfig)
	}
	cmd.Env = append(cmd.Env, spec.Env...)
	if r.process, err = child.Start(cmd); err != nil {
		return nil, err
	}
	return r, nil
}

// Signal sends sig to the process.
func (r *Replica) Signal(sig os.Signal) error {
	if err := r.process.Signal(sig); err != nil {
		return fmt.Errorf("sending %q to %s: %w", sig, r.pod, err)
	}
	return nil
}

// Exited reports whether the process has exited.
func (r *Replica) Exited() bool {
	select {
	case <-r.process.Done():
		return true
	default:
		return false
	}
}

// Wait waits for the process to exit, after which its log is complete. It
// returns the exit code, or -1 if a signal ended the process.
func (r *Replica) Wait(ctx context.Context) (int, error) {
	select {
	case <-r.process.Done():
		return r.process.ExitCode(), nil
	case <-ctx.Done():
		return 0, fmt.Errorf("waiting for %s to exit: %w", r.pod, context.Cause(ctx))
	}
}

// Close kills the process if it still runs, and deletes its files. It returns
// an error if the process reported a data race.
func (r *Replica) Close() error {
	r.process.Kill()
	err := os.RemoveAll(r.home)
	if _, report, found := strings.Cut(r.Output(), "WARNING: DATA RACE"); found {
		err = errors.Join(err, fmt.Errorf("%s has a data race:%.8000s", r.pod, report))
	}
	return err
}
