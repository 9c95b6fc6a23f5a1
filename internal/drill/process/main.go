package process

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

const exitInterrupted = 130

// Main is the main function of a tool that starts processes.
// It calls run, and exits if it fails or is interrupted. Ctrl-C only ends run's
// context, so that run can stop what it has started.
func Main(name string, run func(context.Context) error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx)
	interrupted := ctx.Err() != nil
	stop()
	switch {
	case interrupted:
		fmt.Fprintln(os.Stderr, "\nInterrupted. Nothing is left running.")
		os.Exit(exitInterrupted)
	case err != nil:
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
		os.Exit(1)
	}
}

// UndoNohup lets the children of a test receive HUP, even if the test was started
// under nohup. A child inherits a signal that is ignored, but not one that is
// handled, so this process handles HUP and discards it.
func UndoNohup() {
	if signal.Ignored(syscall.SIGHUP) {
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	}
}
