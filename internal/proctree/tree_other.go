//go:build !linux

package proctree

import (
	"os/exec"
	"time"
)

// A Tree is a command that has been started.
type Tree struct {
	cmd    *exec.Cmd
	exited chan struct{}
	err    error
}

// Start starts cmd. The caller must then call Wait, and must not call cmd.Wait.
func Start(cmd *exec.Cmd) (*Tree, error) {
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	t := &Tree{cmd: cmd, exited: make(chan struct{})}
	go func() {
		defer close(t.exited)
		t.err = cmd.Wait()
	}()
	return t, nil
}

// Exited is closed when the command's own process has exited.
func (t *Tree) Exited() <-chan struct{} { return t.exited }

// EndsWithin reports whether the command has exited.
func (t *Tree) EndsWithin(time.Duration) bool {
	select {
	case <-t.exited:
		return true
	default:
		return false
	}
}

// Stop kills the command.
func (t *Tree) Stop(func() time.Duration) {
	_ = t.cmd.Process.Kill() // it may have exited
	<-t.exited
}

// Wait returns the result of cmd.Wait.
func (t *Tree) Wait() error {
	<-t.exited
	return t.err
}
