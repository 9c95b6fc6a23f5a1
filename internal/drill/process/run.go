package process

import (
	"context"
	"fmt"
	"os/exec"
)

// Run starts cmd as Start does and waits for it to succeed. If ctx ends first,
// it kills the command together with whatever the command started.
func Run(ctx context.Context, cmd *exec.Cmd) error {
	p, err := Start(cmd)
	if err != nil {
		return err
	}
	select {
	case <-p.done:
	case <-ctx.Done():
		killGroup(cmd.Process)
		<-p.done
		return context.Cause(ctx)
	}
	if !cmd.ProcessState.Success() {
		return fmt.Errorf("%s: %s", cmd.Path, cmd.ProcessState)
	}
	return nil
}
