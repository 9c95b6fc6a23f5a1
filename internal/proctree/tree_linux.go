package proctree

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// pollInterval is how often a tree that is ending is looked at. Nothing announces the exit
// of a process that is not our child.
const pollInterval = 10 * time.Millisecond

// A Tree is a command that has been started, and its descendants.
//
// The command gets a process group of its own, which its descendants inherit. One that
// leaves the group, as a daemon does, is still known by a variable in its environment.
type Tree struct {
	cmd    *exec.Cmd
	mark   string
	exited chan struct{}
	// tripwire is a pipe that kills the process group when it is closed.
	tripwire [2]int
}

// Start starts cmd. The caller must then call Wait, and must not call cmd.Wait.
func Start(cmd *exec.Cmd) (*Tree, error) {
	t := &Tree{cmd: cmd, mark: "STEPDOWN_COMMAND_" + rand.Text() + "=1", exited: make(chan struct{})}
	cmd.Env = append(cmd.Environ(), t.mark)
	attributes := *cmp.Or(cmd.SysProcAttr, &syscall.SysProcAttr{})
	attributes.Setpgid, attributes.Pgid = !attributes.Setsid, 0 // a new session is a new group too
	attributes.Pdeathsig = syscall.SIGKILL                      // until the tripwire is set
	cmd.SysProcAttr = &attributes
	if err := unix.Pipe2(t.tripwire[:], unix.O_CLOEXEC); err != nil {
		return nil, fmt.Errorf("making a pipe: %w", err)
	}

	started := make(chan error)
	go func() {
		defer close(t.exited)
		// Pdeathsig fires when the thread ends that started the child, and not the process.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		if started <- err; err != nil {
			return
		}
		// The process stays a zombie until Wait, so that no other can get the group's ID.
		for errors.Is(unix.Waitid(unix.P_PID, cmd.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
			continue
		}
	}()
	if err := <-started; err != nil {
		t.closeTripwire()
		return nil, err
	}
	if err := t.setTripwire(); err != nil {
		t.Stop(func() time.Duration { return 0 })
		_ = t.Wait() // it was killed
		return nil, fmt.Errorf("tying the command to this process: %w", err)
	}
	return t, nil
}

// setTripwire has the kernel kill the process group when this process ends, however it ends.
//
// When one end of a pipe is closed, the kernel sends a signal to the "owner" of the other
// end, if that end is asynchronous. The owner may be a process group, and the signal may be
// KILL. Both ends are set up, since we cannot know which our exit will close first.
func (t *Tree) setTripwire() error {
	for _, end := range t.tripwire {
		for _, setting := range [][2]int{{unix.F_SETOWN, -t.cmd.Process.Pid}, {unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETFL, unix.O_ASYNC}} {
			if _, err := unix.FcntlInt(uintptr(end), setting[0], setting[1]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *Tree) closeTripwire() {
	_, _ = unix.Close(t.tripwire[0]), unix.Close(t.tripwire[1]) // nothing was written
}

// Exited is closed when the command's own process has exited.
func (t *Tree) Exited() <-chan struct{} { return t.exited }

// EndsWithin reports whether all processes of the tree are gone after at most d.
func (t *Tree) EndsWithin(d time.Duration) bool {
	for limit := time.Now().Add(d); len(t.members()) > 0; time.Sleep(pollInterval) {
		if !time.Now().Before(limit) {
			return false
		}
	}
	return true
}

// Stop sends TERM to every process of the tree, and KILL to those that outlast the grace.
// It returns when all are gone. It keeps asking for the grace, which may shrink.
func (t *Tree) Stop(grace func() time.Duration) {
	began := time.Now()
	if grace() > 0 {
		t.signal(unix.SIGTERM)
	}
	for !t.EndsWithin(pollInterval) {
		if time.Since(began) >= grace() {
			t.signal(unix.SIGKILL)
		}
	}
	<-t.exited
}

// signal ignores errors, which mean that a process has just exited. Each process gets the
// signal once: some take a second TERM as an order to quit without cleaning up.
func (t *Tree) signal(signal unix.Signal) {
	_ = unix.Kill(-t.cmd.Process.Pid, signal)
	for _, member := range t.members() {
		if member.group != t.cmd.Process.Pid {
			_ = unix.Kill(member.pid, signal)
		}
	}
}

// Wait returns the result of cmd.Wait. Call it when the tree has ended.
func (t *Tree) Wait() error {
	t.closeTripwire()
	err := t.cmd.Wait()
	// In a container this process is often the init, which inherits orphans and has to reap them.
	for os.Getpid() == 1 {
		if pid, _ := unix.Wait4(-t.cmd.Process.Pid, nil, unix.WNOHANG, nil); pid <= 0 {
			break
		}
	}
	return err
}

type process struct{ pid, group int }

// members returns the processes of the tree that have not exited.
func (t *Tree) members() (members []process) {
	entries, _ := os.ReadDir("/proc") // without it, the tripwire still kills the group
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		// The state and the group follow the program's name, which may hold any character.
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat")
		fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
		if len(fields) < 3 || fields[0] == "Z" {
			continue
		}
		if group, _ := strconv.Atoi(fields[2]); group == t.cmd.Process.Pid || t.hasMarked(entry.Name()) {
			members = append(members, process{pid, group})
		}
	}
	return members
}

func (t *Tree) hasMarked(pid string) bool {
	environment, _ := os.ReadFile("/proc/" + pid + "/environ")
	return slices.Contains(strings.Split(string(environment), "\x00"), t.mark)
}
