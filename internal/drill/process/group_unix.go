//go:build unix

package process

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"syscall"
)

func useOwnGroup(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} }

func killGroup(leader *os.Process) { _ = syscall.Kill(-leader.Pid, syscall.SIGKILL) }

func freezeGroup(leader *os.Process) error { return syscall.Kill(-leader.Pid, syscall.SIGSTOP) }

func thawGroup(leader *os.Process) error { return syscall.Kill(-leader.Pid, syscall.SIGCONT) }

// startWatchdog starts a shell that kills the process group when its input
// ends without a line, which is what the death of this process looks like.
// The kernel's parent-death signal would do the same, but only on Linux, and
// it follows the starting thread rather than the process.
func startWatchdog(group int) (dismiss func(), err error) {
	cmd := exec.Command("/bin/sh", "-c", `read -r line || kill -s KILL -- "-$0"`, strconv.Itoa(group))
	useOwnGroup(cmd)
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
