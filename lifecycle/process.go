package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"k8s.io/klog/v2"
)

const (
	exitFailure = 1
	exitUsage   = 2
	exitSignal  = 128 // plus the signal's number

	// The kubelet keeps no more of the termination log than this.
	maxTerminationLog = 4096

	// A log that nobody drains must not keep the process alive.
	lastWordsPatience = time.Second
)

// terminationLog is a variable so that tests leave the real one alone.
var terminationLog = "/dev/termination-log"

// Main is [Runner.Run] for a process of its own, and does not return.
//
// TERM or INT begins shutdown. A second one exits at once with 128 plus the
// signal's number, and releases nothing. Otherwise Main ends as [Exit] does.
func (r *Runner) Main(ctx context.Context) {
	logger := klog.FromContext(ctx)
	if r.opts.Version != "" {
		logger = logger.WithValues("version", r.opts.Version)
	}

	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, os.Interrupt)
	go func() {
		second := r.awaitSecondSignal(signals)
		number, _ := second.(syscall.Signal)
		exit(logger, exitSignal+int(number), fmt.Errorf("received a second signal: %v", second))
	}()

	err := r.Run(ctx)
	exit(logger, exitCode(err), err)
}

func (r *Runner) awaitSecondSignal(signals <-chan os.Signal) os.Signal {
	first := <-signals
	debounce := time.Now().Add(r.opts.SignalDebounce)
	r.Stop("received signal: " + first.String())
	for {
		if next := <-signals; !time.Now().Before(debounce) {
			return next
		}
	}
}

// Exit ends the process with the code for err: 0 for nil, 2 for [ErrUsage], and
// 1 for anything else. First it logs err, flushes the log, and writes err to
// /dev/termination-log if that exists. Use it for errors met before
// [Runner.Main].
func Exit(err error) {
	exit(klog.Background(), exitCode(err), err)
}

func exitCode(err error) int {
	switch {
	case err == nil:
		return 0
	case errors.Is(err, ErrUsage):
		return exitUsage
	}
	return exitFailure
}

func exit(logger klog.Logger, code int, err error) {
	time.AfterFunc(lastWordsPatience, func() { os.Exit(code) })
	if err == nil {
		logger.Info("Exiting", "code", code)
	} else {
		writeTerminationLog(err)
		logger.Error(err, "Exiting", "code", code)
	}
	klog.Flush()
	os.Exit(code)
}

// writeTerminationLog is best effort: the same cause goes to the log.
func writeTerminationLog(cause error) {
	file, err := os.OpenFile(terminationLog, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return
	}
	text := cause.Error()
	_, _ = file.WriteString(strings.ToValidUTF8(text[:min(len(text), maxTerminationLog)], ""))
	_ = file.Close()
}
