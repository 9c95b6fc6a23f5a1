package lifecycle

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"sync"
	"time"

	"github.com/stepdown/stepdown/internal/proctree"
)

const (
	// maxKillDelay is the longest time from TERM to KILL.
	maxKillDelay = 5 * time.Second

	// leftoverDelay is how long the processes that a command leaves behind get to finish by
	// themselves. One of them may still be passing on the command's output.
	leftoverDelay = time.Second
)

// A Cmd is a child process that runs as a [Do]. Set its directory, environment and streams
// on the embedded [exec.Cmd], but call only the methods of Cmd to run it.
type Cmd struct {
	*exec.Cmd
	ctx context.Context

	// These are set by Start. interrupted may be read once ended is closed.
	tree        *proctree.Tree
	ended       chan struct{}
	interrupted error
	wait        func() error
}

// Command is like [exec.CommandContext], for a program that only the leader may run. The
// command counts as a [Do] until it has exited, together with every process that it has
// started. Those that outlast it by a second are stopped.
//
// When the context of that Do ends, all of those processes get TERM. They get KILL five
// seconds later, or sooner if a successor could start or the shutdown would time out by
// then. If the operator crashes, the kernel kills the command's process group.
//
// On other systems than Linux, only the command's own process is killed, and not after a crash.
func Command(ctx context.Context, name string, args ...string) *Cmd {
	return &Cmd{Cmd: exec.Command(name, args...), ctx: ctx}
}

// Start starts the command, or fails as [Do] does if this process is not the leader.
func (c *Cmd) Start() error {
	if c.tree != nil {
		return errors.New("the command has already been started: make a new one")
	}
	e, err := beginEffect(c.ctx, nil, "the command "+filepath.Base(c.Path))
	if err != nil {
		return err
	}
	// A process that has escaped from the tree must not keep Wait reading for ever.
	c.WaitDelay = cmp.Or(c.WaitDelay, maxKillDelay)
	if c.tree, err = proctree.Start(c.Cmd); err != nil {
		e.end(false)
		e.cancel(nil)
		return err
	}
	c.ended, c.wait = make(chan struct{}), sync.OnceValue(c.tree.Wait)
	go c.supervise(e)
	return nil
}

// supervise ends the effect when the last process of the command has gone.
func (c *Cmd) supervise(e *effect) {
	defer close(c.ended)
	defer e.cancel(nil)
	select {
	case <-c.tree.Exited():
		if c.tree.EndsWithin(leftoverDelay) {
			e.end(false)
			return
		}
	case <-e.ctx.Done():
		c.interrupted = context.Cause(e.ctx)
	}
	c.tree.Stop(e.killDelay)
	// What the command had asked of other systems may go on without it.
	e.end(true)
}

// killDelay is how long a command may take to obey TERM.
func (e *effect) killDelay() time.Duration {
	switch s := e.writers; {
	case s == nil:
		return maxKillDelay
	case s.term.Err() != nil:
		// The grace is never below a second, even if the successor has already started.
		return min(maxKillDelay, s.term.Grace()-time.Second)
	case s.finishing.Err() != nil:
		return max(s.group.deadline.reserve(), s.runner.deadline.reserve()) / 2
	default:
		return maxKillDelay
	}
}

// Wait waits for the command and its descendants. If they had to be stopped, the error
// says why.
func (c *Cmd) Wait() error {
	if c.tree == nil {
		return errors.New("the command has not been started: call Start first")
	}
	<-c.ended
	if err := c.wait(); c.interrupted == nil {
		return err
	} else if err != nil {
		return fmt.Errorf("%w, because it was stopped: %w", err, c.interrupted)
	}
	return fmt.Errorf("the command was stopped: %w", c.interrupted)
}

// Run starts the command and waits for it.
func (c *Cmd) Run() error {
	if err := c.Start(); err != nil {
		return err
	}
	return c.Wait()
}

// Output runs the command and returns its standard output. Unless Stderr is set, an
// [exec.ExitError] has the standard error.
func (c *Cmd) Output() ([]byte, error) {
	if c.Stdout != nil {
		return nil, errors.New("the command's Stdout is already set: call Run")
	}
	var stdout, stderr bytes.Buffer
	if c.Stdout = &stdout; c.Stderr == nil {
		c.Stderr = &stderr
	}
	err := c.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		exit.Stderr = stderr.Bytes()
	}
	return stdout.Bytes(), err
}

// CombinedOutput runs the command and returns its standard output and error together.
func (c *Cmd) CombinedOutput() ([]byte, error) {
	if c.Stdout != nil || c.Stderr != nil {
		return nil, errors.New("the command's Stdout or Stderr is already set: call Run")
	}
	var output bytes.Buffer
	c.Stdout, c.Stderr = &output, &output
	err := c.Run()
	return output.Bytes(), err
}
