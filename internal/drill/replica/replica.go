// Package replica runs an operator as a real process, the way a kubelet would.
// Each replica reaches the API server through a fault proxy of its own, and its
// log can be followed while it runs.
package replica

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/process"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// A Spec says what to run.
type Spec struct {
	// Path is the executable.
	Path string
	Args []string
	// Pod is the value of POD_NAME.
	Pod string
	// Config and Namespace make up the kubeconfig that KUBECONFIG names. If
	// Config is nil, the process is given none.
	Config    *rest.Config
	Namespace string
	// Env is added to the environment. Nothing is inherited, so that a replica
	// can never find the caller's own cluster.
	Env []string
}

// A Replica is an operator's process and the proxy in front of it. The process
// dies with the one that started it.
type Replica struct {
	// Name is the Client of its recorded requests. No two replicas may share one.
	Name  string
	Proxy *proxy.Proxy
	// Spec may be changed until Start.
	Spec Spec

	recorder *proxy.Recorder
	log      *log
	home     string
	process  *process.Process
	pipe     *pipe
	// exited is closed once the process has exited and its log is complete.
	exited  chan struct{}
	crashed atomic.Pointer[time.Time]
}

// New starts a replica's proxy to server, but not yet its process, so that faults
// can be injected first. It points spec.Config at the proxy, and names the Pod
// after the replica unless spec names one. Call Close afterwards.
func New(name string, spec Spec, server *rest.Config, recorder *proxy.Recorder) (*Replica, error) {
	p, err := proxy.Start(name, server, recorder)
	if err != nil {
		return nil, err
	}
	spec.Config, spec.Pod = p.Config(), cmp.Or(spec.Pod, name)
	return &Replica{Name: name, Proxy: p, Spec: spec, recorder: recorder, exited: make(chan struct{}), log: &log{grew: make(chan struct{})}}, nil
}

// Start starts the process.
func (r *Replica) Start() (err error) {
	if r.home, err = os.MkdirTemp("", "stepdown-replica-"); err != nil {
		return err
	}
	kubeconfig := filepath.Join(r.home, "kubeconfig")
	cmd := exec.Command(r.Spec.Path, r.Spec.Args...)
	cmd.Dir = r.home
	// By default the race detector sleeps for a second before every exit.
	cmd.Env = []string{"HOME=" + r.home, "POD_NAME=" + r.Spec.Pod, "GORACE=atexit_sleep_ms=0"}
	if r.Spec.Config != nil {
		if err := controlplane.WriteKubeconfig(kubeconfig, r.Spec.Config, r.Spec.Namespace); err != nil {
			return err
		}
		cmd.Env = append(cmd.Env, "KUBECONFIG="+kubeconfig)
	}
	cmd.Env = append(cmd.Env, r.Spec.Env...)

	if r.pipe, err = newPipe(r.log); err != nil {
		return err
	}
	cmd.Stdout, cmd.Stderr = r.pipe.writer, r.pipe.writer
	if r.process, err = process.Start(cmd); err != nil {
		r.pipe.close()
		return err
	}
	go func() {
		<-r.process.Done()
		r.pipe.close()
		r.log.finish()
		close(r.exited)
	}()
	return nil
}

// Signal sends sig to the process.
func (r *Replica) Signal(sig os.Signal) error {
	if err := r.process.Signal(sig); err != nil {
		return fmt.Errorf("sending %q to %s: %w", sig, r.Name, err)
	}
	return nil
}

// Started reports whether Start has succeeded.
func (r *Replica) Started() bool { return r.process != nil }

// Running reports whether the process has started and not exited.
func (r *Replica) Running() bool { return r.Started() && !r.Exited() }

// Exited reports whether the process has exited.
func (r *Replica) Exited() bool {
	select {
	case <-r.exited:
		return true
	default:
		return false
	}
}

// Wait waits for the process to exit, after which its log is complete. It
// returns the exit code, or -1 if a signal ended the process.
func (r *Replica) Wait(ctx context.Context) (int, error) {
	select {
	case <-r.exited:
		return r.process.ExitCode(), nil
	case <-ctx.Done():
		return 0, fmt.Errorf("waiting for %s to exit: %w", r.Name, context.Cause(ctx))
	}
}

// Crash kills a replica whose successor can prove it dead, as through a shared
// state directory. It notes the time, after which an early takeover is legitimate.
func (r *Replica) Crash() {
	r.process.Kill()
	<-r.exited
	r.crashed.Store(new(time.Now()))
}

// Crashed returns the time of Crash, if it was called.
func (r *Replica) Crashed() (at time.Time, ok bool) {
	if crashed := r.crashed.Load(); crashed != nil {
		return *crashed, true
	}
	return time.Time{}, false
}

// Close kills the process if it still runs, deletes its files and stops its
// proxy. It returns an error if the process reported a data race. It may be
// called more than once.
func (r *Replica) Close() error {
	if r.Started() {
		r.process.Kill()
		<-r.exited
	}
	err := errors.Join(os.RemoveAll(r.home), r.Proxy.Close())
	if _, report, found := strings.Cut(r.Output(), "WARNING: DATA RACE"); found {
		err = errors.Join(err, fmt.Errorf("%s has a data race:%.8000s", r.Name, report))
	}
	return err
}
