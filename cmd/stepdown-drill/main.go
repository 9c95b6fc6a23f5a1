// Command stepdown-drill tests how a Kubernetes operator fails over. It runs two
// replicas of any operator's binary, makes the leader fail in several ways, and judges
// the requests that they send. The operator need not be built with stepdown.
//
// See docs/drill.md, or run stepdown-drill --help.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/pflag"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // for kubeconfigs that sign in with OIDC
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/drill"
	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/report"
)

const (
	exitPassed      = 0
	exitFindings    = 1
	exitCannotRun   = 2
	exitInterrupted = 130
)

func main() { os.Exit(run()) }

func run() int {
	cmd, err := parse(os.Args[1:])
	if errors.Is(err, pflag.ErrHelp) {
		fmt.Print(usage())
		return exitPassed
	} else if err != nil {
		return fail(err)
	}

	// client-go would print the server's warnings in the middle of the progress.
	klog.SetLogger(logr.Discard())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	// Ctrl-C also ends a tee that reads our output. The next line of progress would then
	// end this process by SIGPIPE, before it has cleaned up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	cmd.Progress = os.Stderr
	found, err := drill.Run(ctx, cmd.Options)
	found.Operator, found.Incomplete = plain.Line(filepath.Base(cmd.Path)), err != nil
	if len(found.Drills) > 0 {
		err = errors.Join(err, cmd.write(found))
	}
	switch {
	case ctx.Err() != nil:
		fmt.Fprintln(os.Stderr, "\nInterrupted. Nothing is left running.")
		return exitInterrupted
	case err != nil:
		return fail(err)
	case found.Verdict() != judge.Pass:
		return exitFindings
	}
	return exitPassed
}

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "stepdown-drill:", err)
	return exitCannotRun
}

// write writes the results to standard output, and the page to its file.
func (c command) write(found report.Report) error {
	show := found.WriteText
	if c.json {
		show = found.WriteJSON
	}
	if err := show(os.Stdout); err != nil || c.page == "" {
		return err
	}
	var page bytes.Buffer
	if err := found.WriteHTML(&page); err != nil {
		return err
	}
	if err := os.WriteFile(c.page, page.Bytes(), 0o666); err != nil {
		return fmt.Errorf("cannot write the report: %w", err)
	}
	fmt.Fprintf(os.Stderr, "The timelines are in %s.\n", c.page)
	return nil
}
