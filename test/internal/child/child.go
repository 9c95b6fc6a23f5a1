// Package child starts processes that cannot outlive the one that started them.
package child

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"syscall"
)

// A Process is a started command that is being waited for.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
}

// Start starts cmd in a process group of its own, so that a Ctrl-C at the
// terminal reaches only the parent, which then stops its children in order.
// If the parent dies, however it dies, the group is killed.
func Start(cmd *exec.Cmd) (*Process, error) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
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
		dismiss()
	}()
	return p, nil
}

// startWatchdog starts a shell that kills the process group when its input
// ends without a line, which is what the death of this process looks like.
// The kernel's parent-death signal would do the same, but only on Linux, and
// it follows the starting thread rather than the process.
func startWatchdog(group int) (dismiss func(), err error) {
	cmd := exec.Command("/bin/sh", "-c", `read -r line || kill -s KILL -- "-$0"`, strconv.Itoa(group))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return func() {
		_, _ = fmt.Fprintln(input)
		_ = cmd.Wait()
	}, nil
}

// Signal sends sig to the process.
func (p *Process) Signal(sig os.Signal) error { return p.cmd.Process.Signal(sig) }

// Done is closed once the process has exited and its output has been copied.
func (p *Process) Done() <-chan struct{} { return p.done }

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
