//go:build unix

package lifecycle_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"

	"github.com/stepdown/stepdown/internal/drill/process"
	"github.com/stepdown/stepdown/lifecycle"
)

const childVariable = "LIFECYCLE_TEST_CHILD"

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) != "" {
		play(os.Args[1], os.Args[2])
	}
	process.UndoNohup()
	goleak.VerifyTestMain(m)
}

// loudElector says on stderr when it is released.
type loudElector struct{ lifecycle.Term }

func (e loudElector) Campaign(context.Context) (lifecycle.Term, error) { return e, nil }
func (loudElector) Close(context.Context) error                        { return nil }
func (loudElector) Open()                                              {}
func (loudElector) Err() error                                         { return nil }
func (loudElector) Lost() <-chan struct{}                              { return nil }
func (loudElector) Abandon()                                           {}
func (loudElector) Release(context.Context) error                      { klog.Info("Lease released"); return nil }

type blockedWriter struct{}

func (blockedWriter) Write([]byte) (int, error) {
	fmt.Fprintln(os.Stderr, "log blocked")
	select {}
}

// play is the main function of a child process.
func play(script, terminationLog string) {
	ctx := context.Background()
	opts := lifecycle.Options{Elector: loudElector{}, Version: "v1.2.3"}
	// Unless the script says otherwise, the drain lasts until stdin is closed.
	run := func(ctx context.Context) error {
		klog.Info("Working")
		<-ctx.Done()
		klog.Info("Draining")
		_, _ = os.Stdin.Read(make([]byte, 1))
		return nil
	}
	lifecycle.SetTerminationLog(terminationLog)

	switch script {
	case "exit nil":
		lifecycle.Exit(nil)
	case "exit usage":
		lifecycle.Exit(fmt.Errorf("%w: no such flag", lifecycle.ErrUsage))
	case "exit long":
		lifecycle.Exit(errors.New(strings.Repeat("€", 2000)))
	case "fail":
		run = func(context.Context) error { return errBoom }
	case "panic":
		run = func(context.Context) error { panic("boom") }
	case "bad option":
		opts.Linger = -time.Second
	case "short timeout":
		opts.ShutdownTimeout = 50 * time.Millisecond
	case "long debounce":
		opts.SignalDebounce = time.Hour
	case "short debounce":
		opts.SignalDebounce = time.Nanosecond
	case "ignore hangup":
		opts.IgnoreHangup = true
	case "blocked log":
		ctx = klog.NewContext(ctx, textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(blockedWriter{}))))
	}
	r := lifecycle.New(opts)
	r.Lead("loop", run)
	r.Main(ctx)
}

type child struct {
	t           *testing.T
	cmd         *exec.Cmd
	endDrain    func() error
	closeStderr func() error
	stderr      *bufio.Scanner
	transcript  strings.Builder
}

func startProcess(t *testing.T, script, terminationLog string, launcher ...string) *child {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute) // only a hang gets this far
	t.Cleanup(cancel)

	args := slices.Concat(launcher, []string{self, script, terminationLog})
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env = append(os.Environ(), childVariable+"=1", "GORACE=atexit_sleep_ms=0")
	stdin, err := cmd.StdinPipe()
	must(t, err)
	stderr, err := cmd.StderrPipe()
	must(t, err)
	must(t, cmd.Start())
	return &child{t: t, cmd: cmd, endDrain: stdin.Close, closeStderr: stderr.Close, stderr: bufio.NewScanner(stderr)}
}

func (p *child) next() bool {
	ok := p.stderr.Scan()
	p.transcript.WriteString(p.stderr.Text() + "\n")
	return ok
}

// signalAfter sends signal once the process has logged text.
func (p *child) signalAfter(text string, signal syscall.Signal) {
	p.t.Helper()
	for !strings.Contains(p.transcript.String(), text) {
		if !p.next() {
			p.t.Fatalf("the process ended without saying %q:\n%s", text, &p.transcript)
		}
	}
	must(p.t, p.cmd.Process.Signal(signal))
}

func (p *child) wait() (code int, log string) {
	for p.next() {
	}
	_ = p.cmd.Wait() // the exit code says more
	return p.cmd.ProcessState.ExitCode(), p.transcript.String()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestProcess(t *testing.T) {
	signals := func(first, second syscall.Signal, thenDrain bool) func(*child) {
		return func(p *child) {
			p.signalAfter("Working", first)
			if second != 0 {
				p.signalAfter("Draining", second)
			}
			if thenDrain {
				must(p.t, p.endDrain())
			}
		}
	}
	const (
		sigterm, sigint = syscall.SIGTERM, syscall.SIGINT
		untouched       = "left by an earlier container, and longer than most causes"
		second          = "received a second signal: "
	)
	for name, c := range map[string]struct {
		script     string
		drive      func(*child)
		code       int
		released   bool
		log, cause string
	}{
		"TERM":                  {"", signals(sigterm, 0, true), 0, true, `cause="received signal: terminated"`, untouched},
		"INT":                   {"", signals(sigint, 0, true), 0, true, `"Exiting" version="v1.2.3" code=0`, untouched},
		"HUP":                   {"", signals(syscall.SIGHUP, 0, true), 0, true, `cause="received signal: hangup"`, untouched},
		"HUP, ignored":          {"ignore hangup", hangUpThenTerminate, 0, true, `cause="received signal: terminated"`, untouched},
		"TERM then HUP":         {"", signals(sigterm, syscall.SIGHUP, true), 0, true, "code=0", untouched},
		"second TERM":           {"", signals(sigterm, sigterm, false), 143, false, "code=143", second + "terminated"},
		"TERM then INT":         {"", signals(sigterm, sigint, false), 130, false, "code=130", second + "interrupt"},
		"repeat in the window":  {"long debounce", repeatThenDrain, 0, true, "code=0", untouched},
		"repeat after it":       {"short debounce", signals(sigterm, sigterm, false), 143, false, "code=143", second + "terminated"},
		"timeout":               {"short timeout", signals(sigterm, 0, false), 1, false, "Goroutine is stuck", "shutdown timed out waiting for loop"},
		"failure":               {"fail", nil, 1, true, "code=1", "loop: boom"},
		"panic":                 {"panic", nil, 1, true, "Goroutine panicked", "loop: panic: boom"},
		"bad option":            {"bad option", nil, 2, false, "code=2", "bad usage: the linger time is -1s: make it positive, or zero for the default"},
		"Exit with nil":         {"exit nil", nil, 0, false, "code=0", untouched},
		"Exit with bad usage":   {"exit usage", nil, 2, false, "no such flag", "bad usage: no such flag"},
		"Exit with a long text": {"exit long", nil, 1, false, "code=1", strings.Repeat("€", 4096/3)},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "termination-log")
			must(t, os.WriteFile(path, []byte(untouched), 0o600))
			p := startProcess(t, c.script, path)
			if c.drive != nil {
				c.drive(p)
			}
			code, log := p.wait()
			if released := strings.Contains(log, "Lease released"); code != c.code || released != c.released {
				t.Errorf("exit code %d and released %v, want %d and %v:\n%s", code, released, c.code, c.released, log)
			}
			wantContains(t, log, c.log)
			if code == 0 && strings.Contains("\n"+log, "\nE") {
				t.Errorf("a clean stop logged an error:\n%s", log)
			}
			cause, err := os.ReadFile(path)
			must(t, err)
			wantList(t, []string{string(cause)}, c.cause)
		})
	}
}

func hangUpThenTerminate(p *child) {
	p.signalAfter("Working", syscall.SIGHUP)
	// An ignored signal leaves no trace to wait for. The pause only gives a handler
	// that should not be there the time to act first.
	time.Sleep(100 * time.Millisecond)
	p.signalAfter("Working", syscall.SIGTERM)
	must(p.t, p.endDrain())
}

func TestHangupStaysIgnoredUnderNohup(t *testing.T) {
	p := startProcess(t, "", filepath.Join(t.TempDir(), "absent"), "nohup")
	hangUpThenTerminate(p)
	_, log := p.wait()
	wantContains(t, log, `cause="received signal: terminated"`)
}

func TestStepsDownAfterTheLogsReaderHasGone(t *testing.T) {
	p := startProcess(t, "", filepath.Join(t.TempDir(), "absent"))
	p.signalAfter("Working", 0)
	must(t, errors.Join(p.closeStderr(), p.cmd.Process.Signal(syscall.SIGTERM), p.endDrain()))
	if code, _ := p.wait(); code != 0 {
		t.Errorf("the process ended with %v, want the exit code 0", p.cmd.ProcessState)
	}
}

func repeatThenDrain(p *child) {
	p.signalAfter("Working", syscall.SIGTERM)
	p.signalAfter("Draining", syscall.SIGTERM)
	// An ignored signal leaves no trace to wait for. The pause only gives a
	// broken debounce the time to exit.
	time.Sleep(100 * time.Millisecond)
	must(p.t, p.endDrain())
}

func TestSecondSignalExitsDespiteABlockedLog(t *testing.T) {
	path := filepath.Join(t.TempDir(), "absent")
	p := startProcess(t, "blocked log", path)
	// The signals differ so that they cannot merge. Either may arrive first.
	p.signalAfter("log blocked", syscall.SIGINT)
	p.signalAfter("log blocked", syscall.SIGTERM)
	if code, log := p.wait(); code != 130 && code != 143 {
		t.Errorf("exit code %d, want that of a second signal:\n%s", code, log)
	}
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the termination log was created: %v", err)
	}
}
