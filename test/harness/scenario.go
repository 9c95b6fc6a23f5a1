package harness

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

const defaultStepTimeout = 100 * time.Second

// A Scenario is a deployment that belongs to one test. Its steps wait for
// events, and fail the test on any error. Whatever else the test asserts, the
// checker judges the recorded history when the test ends.
type Scenario struct {
	*Deployment
	// Program and Args are what Add, Start, Leader and Standby run.
	Program Program
	Args    []string
	// LegacyLock names a ConfigMap that the checker is to take for a lock.
	LegacyLock string
	// StepTimeout bounds each step, so that a hang fails its test with a report.
	StepTimeout time.Duration
	// Unchecked turns the checker off. That is for programs that do not promise what
	// it checks, and for an etcd restore, after which it cannot order the records.
	Unchecked bool

	t         T
	stopChurn func()
}

// New returns a scenario on the shared control plane, with one source.
func New(t *testing.T, program Program, args ...string) *Scenario {
	t.Helper()
	return On(t, shared, DeploymentOptions{}, program, args...)
}

// On is New with a choice of control plane and options.
func On(t T, cp *controlplane.ControlPlane, opts DeploymentOptions, program Program, args ...string) *Scenario {
	t.Helper()
	s := &Scenario{Program: program, Args: args, t: t, StepTimeout: defaultStepTimeout, stopChurn: func() {}}
	var err error
	s.Deployment, err = NewDeployment(s.Context(), cp, opts)
	s.Must(err)
	t.Cleanup(s.finish)
	s.Edit(Source)
	return s
}

// Context returns a context for one step.
func (s *Scenario) Context() context.Context {
	ctx, cancel := context.WithTimeout(s.t.Context(), s.StepTimeout)
	s.t.Cleanup(cancel)
	return ctx
}

// Must fails the test if err is not nil.
func (s *Scenario) Must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatalf("%v", err)
	}
}

// Eventually polls check until it returns nil. It is for changes that announce
// themselves with no request and no log line.
func (s *Scenario) Eventually(check func(context.Context) error) {
	s.t.Helper()
	var last error
	err := wait.PollUntilContextCancel(s.Context(), 25*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		err := check(ctx)
		if ctx.Err() == nil {
			last = err
		}
		return err == nil, nil
	})
	if err != nil {
		s.t.Fatalf("%v: %v", err, last)
	}
}

// Edit creates or changes a source, and returns its new version.
func (s *Scenario) Edit(name string, targets ...string) int {
	s.t.Helper()
	version, err := s.Deployment.Edit(s.Context(), name, targets...)
	s.Must(err)
	return version
}

// Churn keeps changing the source until stop or Settle is called.
func (s *Scenario) Churn() (stop func()) {
	s.stopChurn()
	s.stopChurn = s.Deployment.Churn(s.t.Context(), 250*time.Millisecond)
	return s.stopChurn
}

// Await returns the first matching request that arrived after since, waiting
// for one if need be. The zero time takes in the whole record.
func (s *Scenario) Await(since time.Time, matches ...proxy.Match) proxy.Request {
	s.t.Helper()
	r, err := s.Recorder.Wait(s.Context(), since, matches...)
	s.Must(err)
	return r
}

// Never fails the test if a matching request has been recorded.
func (s *Scenario) Never(what string, matches ...proxy.Match) {
	s.t.Helper()
	if found := s.Recorder.Requests(matches...); len(found) > 0 {
		s.t.Errorf("%s, in %d requests, first: %s", what, len(found), found[0])
	}
}

// Mirror changes the source, and returns the write that brings its copy up to date.
func (s *Scenario) Mirror() proxy.Request {
	s.t.Helper()
	return s.Await(time.Time{}, s.Copy, proxy.Succeeded, AtLeast(s.Edit(Source)))
}

// Settle ends a scenario. It stops the faults, waits until somebody works, and
// sends TERM to every replica that still runs. Each must exit with 0, the
// copies must match their sources, and the Lease must be free.
func (s *Scenario) Settle() {
	s.t.Helper()
	s.stopChurn()
	for _, r := range s.Replicas() {
		s.Must(r.Proxy.Heal())
	}
	healed := time.Now()
	s.Mirror()

	var stopping []*Actor
	for _, r := range s.Replicas() {
		if r.Running() {
			stopping = append(stopping, &Actor{r, s})
		}
	}
	for _, r := range stopping {
		r.Logs("Listening") // It handles signals from here on.
		r.Send(syscall.SIGTERM)
	}
	for _, r := range stopping {
		r.Exits(0)
	}
	s.Must(s.History().CheckSettled(healed))
}

func (s *Scenario) finish() {
	s.stopChurn()
	if err := s.Close(); err != nil {
		s.t.Errorf("%v", err)
	}
	h := s.History()
	h.LegacyLock = s.LegacyLock
	if err := h.Check(); err != nil && !s.Unchecked {
		s.t.Errorf("the checker found:\n%v", err)
	}
	if s.t.Failed() {
		s.report()
	}
}

func (s *Scenario) report() {
	var requests strings.Builder
	s.Recorder.Dump(&requests)
	s.show("requests", requests.String(), 150)
	for _, r := range s.Replicas() {
		if r.Started() {
			s.show(r.Name+".log", r.Output(), 60)
		}
	}
}

// show logs the end of text. The whole is kept if go test is given -artifacts.
func (s *Scenario) show(name, text string, lines int) {
	s.t.Logf("%s:\n%s", name, tail(text, lines))
	if test, ok := s.t.(*testing.T); ok {
		if err := os.WriteFile(filepath.Join(test.ArtifactDir(), name), []byte(text), 0o600); err != nil {
			test.Log(err)
		}
	}
}

func tail(text string, n int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	var b strings.Builder
	for _, line := range lines[max(0, len(lines)-n):] {
		fmt.Fprintf(&b, "%.600s\n", line)
	}
	return b.String()
}
