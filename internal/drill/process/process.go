// Package process starts child processes that cannot outlive their parent, and
// stops them in order when the user presses Ctrl-C.
package process

import (
	"fmt"
	"os"
	"os/exec"
	"time"
)

// A Process is a started command that is being waited for.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
	// exited may be read once done is closed.
	exited time.Time
}

// Start starts cmd in a process group of its own, so that a Ctrl-C at the
// terminal reaches only the parent, which then stops its children in order.
// If the parent dies, however it dies, the group is killed. So is what remains of
// it when the process exits, as in a container. Windows has no such groups, so
// there the caller must kill the process itself.
func Start(cmd *exec.Cmd) (*Process, error) {
	useOwnGroup(cmd)
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	dismiss, err := startWatchdog(cmd.Process.Pid)
	if err != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		return nil, fmt.Errorf("starting the watchdog of %s: %w", cmd.Path, err)
	}
	p := &Process{cmd: cmd, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		_ = cmd.Wait()
		p.exited = time.Now()
		killGroup(cmd.Process)
		dismiss()
	}()
	return p, nil
}

// Signal sends sig to the process.
func (p *Process) Signal(sig os.Signal) error { return p.cmd.Process.Signal(sig) }

// Freeze stops the process and whatever it has started, until Thaw is called.
func (p *Process) Freeze() error { return freezeGroup(p.cmd.Process) }

// Thaw lets a frozen process run again.
func (p *Process) Thaw() error { return thawGroup(p.cmd.Process) }

// Done is closed once the process has exited and its output has been copied.
func (p *Process) Done() <-chan struct{} { return p.done }

// Exited returns when the process exited. The time is zero while it runs.
func (p *Process) Exited() time.Time {
	select {
	case <-p.done:
		return p.exited
	default:
		return time.Time{}
	}
}

// Kill kills the process, if it still runs, and waits for it.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	<-p.done
}

// ExitCode waits for the process and returns its exit code, or -1 if a signal
// ended it.
func (p *Process) ExitCode() int {
	<-p.done
	return p.cmd.ProcessState.ExitCode()
}
