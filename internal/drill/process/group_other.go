//go:build !unix

package process

import (
	"errors"
	"os"
	"os/exec"
)

// These systems have no Unix process groups, so each process stands alone.

func useOwnGroup(*exec.Cmd) {}

func killGroup(leader *os.Process) { _ = leader.Kill() }

func freezeGroup(*os.Process) error { return errors.ErrUnsupported }

func thawGroup(*os.Process) error { return errors.ErrUnsupported }

func startWatchdog(int) (dismiss func(), err error) { return func() {}, nil }
