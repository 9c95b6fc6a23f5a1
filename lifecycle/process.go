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

	// The kubelet keeps at most this many bytes of the termination log.
	maxTerminationLog = 4096

	// exitLogTimeout limits the time spent on the last log line, so that a blocked
	// log cannot keep the process alive.
	exitLogTimeout = time.Second
)

// terminationLog is a variable so that tests can use a temporary file.
var terminationLog = "/dev/termination-log"

// Main calls [Runner.Run], handles signals, and exits the process. It does not
// return.
//
// TERM or INT begins a graceful shutdown. A second signal exits immediately,
// without releasing the lease, and the exit code is 128 plus the signal's number.
// Otherwise Main passes Run's result to [Exit].
//
// HUP also begins a graceful shutdown, unless Options.IgnoreHangup is set or the
// process was started with HUP ignored, as nohup does. It never counts as one of
// the two signals. The process also survives if the reader of its standard output
// or error goes away, which would otherwise kill it with the lease still held.
func (r *Runner) Main(ctx context.Context) {
	logger := klog.FromContext(ctx)
	if r.opts.Version != "" {
		logger = logger.WithValues("version", r.opts.Version)
	}

	// Notify, unlike Ignore, is not inherited by programs that this one starts.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	r.handleHangup()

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

// handleHangup keeps HUP apart from the other signals, because it often comes with
// one: a closing terminal sends it twice, and systemd can send it after TERM.
func (r *Runner) handleHangup() {
	if signal.Ignored(syscall.SIGHUP) {
		return
	}
	hangup := make(chan os.Signal, 1)
	signal.Notify(hangup, syscall.SIGHUP)
	if !r.opts.IgnoreHangup {
		go func() { r.Stop("received signal: " + (<-hangup).String()) }()
	}
}

// awaitSecondSignal begins shutdown on the first signal, and returns the next one
// that arrives after the debounce time.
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

// Exit logs err, writes it to /dev/termination-log if that file exists, flushes
// the log, and exits the process. The exit code is 0 for nil, 2 for [ErrUsage],
// and 1 for any other error. Use it for errors that occur before [Runner.Main].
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
	time.AfterFunc(exitLogTimeout, func() { os.Exit(code) })
	if err == nil {
		logger.Info("Exiting", "code", code)
	} else {
		writeTerminationLog(err)
		logger.Error(err, "Exiting", "code", code)
	}
	klog.Flush()
	os.Exit(code)
}

// writeTerminationLog ignores errors, because the same cause also goes to the
// log.
func writeTerminationLog(cause error) {
	file, err := os.OpenFile(terminationLog, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return
	}
	text := cause.Error()
	_, _ = file.WriteString(strings.ToValidUTF8(text[:min(len(text), maxTerminationLog)], ""))
	_ = file.Close()
}
