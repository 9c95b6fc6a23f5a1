package harness

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
)

// An Actor adds test steps to a replica in a scenario. Each step waits for an
// event, and fails the test on any error.
type Actor struct {
	*replica.Replica
	s *Scenario
}

// Add prepares a replica without starting it. Its args follow the scenario's.
func (s *Scenario) Add(name string, args ...string) *Actor {
	s.t.Helper()
	_, err := s.Program.Build(s.t.Context()) // The compiler may need longer than a step has.
	s.Must(err)
	r, err := s.Deployment.Add(s.Context(), name, s.Program, slices.Concat(s.Args, args)...)
	s.Must(err)
	return &Actor{r, s}
}

// Start starts a replica, and waits for nothing.
func (s *Scenario) Start(name string, args ...string) *Actor {
	s.t.Helper()
	return s.Add(name, args...).Start()
}

// Leader starts a replica, and waits until it has written a copy.
func (s *Scenario) Leader(name string, args ...string) *Actor {
	s.t.Helper()
	r := s.Start(name, args...)
	r.Works()
	return r
}

// Standby starts a replica, and waits until it watches a Lease that it cannot have.
func (s *Scenario) Standby(name string, args ...string) *Actor {
	s.t.Helper()
	r := s.Start(name, args...)
	r.Logs("Waiting for the lock")
	r.Awaits(time.Time{}, proxy.Lease, proxy.Verb("watch"), proxy.Answered)
	return r
}

// Start starts a replica that Add prepared.
func (r *Actor) Start() *Actor {
	r.s.t.Helper()
	r.s.Must(r.Replica.Start())
	return r
}

// Send sends a signal, and returns a time just before it did.
func (r *Actor) Send(sig os.Signal) time.Time {
	r.s.t.Helper()
	before := time.Now()
	r.s.Must(r.Signal(sig))
	return before
}

// Exits waits for the process to exit with this code.
func (r *Actor) Exits(want int) {
	r.s.t.Helper()
	code, err := r.Wait(r.s.Context())
	if err != nil {
		// These lines name the goroutines that a shutdown is waiting for.
		r.s.t.Fatalf("%v, and its log ends with:\n%s", err, tail(r.Output(), 3))
	}
	r.Proxy.Flush()
	if code != want {
		r.s.t.Fatalf("%s exited with code %d, want %d", r.Name, code, want)
	}
}

// Logs waits for a line with this message and these keys and values.
func (r *Actor) Logs(msg string, keysAndValues ...string) replica.Line {
	r.s.t.Helper()
	line, err := r.WaitLog(r.s.Context(), msg, keysAndValues...)
	r.s.Must(err)
	return line
}

// Says waits for a line that contains all of the phrases.
func (r *Actor) Says(phrases ...string) replica.Line {
	r.s.t.Helper()
	line, err := r.WaitLine(r.s.Context(), 0, func(l replica.Line) bool {
		return !slices.ContainsFunc(phrases, func(phrase string) bool { return !strings.Contains(l.Raw, phrase) })
	})
	if err != nil {
		r.s.t.Fatalf("%q: %v", phrases, err)
	}
	return line
}

// Awaits is [Scenario.Await] for the replica's own requests. It fails at once
// if the process exits without having sent one.
func (r *Actor) Awaits(since time.Time, matches ...proxy.Match) proxy.Request {
	r.s.t.Helper()
	found, err := r.Await(r.s.Context(), since, matches...)
	r.s.Must(err)
	return found
}

// Works changes the source, and waits until this replica has copied the change.
func (r *Actor) Works() proxy.Request {
	r.s.t.Helper()
	return r.Awaits(time.Time{}, r.s.Copy, proxy.Succeeded, AtLeast(r.s.Edit(Source)))
}

// Renews waits for n more successful claims, and returns the last. It is how a
// test lets time pass.
func (r *Actor) Renews(n int) (last proxy.Request) {
	r.s.t.Helper()
	for since := time.Now(); n > 0; n, since = n-1, last.Arrived {
		last = r.Awaits(since, proxy.Claim, proxy.Succeeded)
	}
	return last
}

const renewDeadlineFlag = "--leader-elect-renew-deadline="

// Timings returns the flags for these timings.
func Timings(leaseDuration, renewDeadline, retryPeriod time.Duration) []string {
	return []string{
		"--leader-elect-profile=kubernetes",
		fmt.Sprint("--leader-elect-lease-duration=", leaseDuration),
		fmt.Sprint(renewDeadlineFlag, renewDeadline),
		fmt.Sprint("--leader-elect-retry-period=", retryPeriod),
	}
}
