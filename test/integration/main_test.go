// Package integration runs the operators as real processes against a real API
// server. Order is asserted from the server's side, and the checker of package
// history judges every test.
package integration

import (
	"slices"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/test/harness"
)

// unruly is an operator that misbehaves on request.
const unruly harness.Program = "test/integration/unruly"

var operators = []harness.Program{harness.DemoOperator, harness.ControllerRuntime}

const (
	leaseDuration = 8 * time.Second
	// renewalsPerLease is how many renewals take longer than leaseDuration.
	renewalsPerLease = 10
)

// A step of a scenario fails after 100 s. Timings beyond that turn "without
// waiting for expiry" into something that a test can assert with no stopwatch.
var (
	// expiring is for tests that wait for a lease to run out.
	expiring = harness.Timings(leaseDuration, 6*time.Second, time.Second)
	// lasting never runs out.
	lasting = harness.Timings(10*time.Minute, 9*time.Minute, time.Second)
	// unhurried never even renews or polls, so only a watch can bring news.
	unhurried = harness.Timings(10*time.Minute, 9*time.Minute, 4*time.Minute)
)

// stubborn makes the mirror loop ignore its contexts, so that only the guard
// stands between a deposed leader and the server.
const stubborn = "--drain-delay=1h"

// ever is the time since which everything has happened.
var ever time.Time

func TestMain(m *testing.M) {
	harness.Main(m, controlplane.Options{}, append(slices.Clone(operators), unruly, provisioner, harness.Reaper)...)
}

// forEach runs a test once for each program, in parallel with every other.
func forEach(t *testing.T, programs []harness.Program, args []string, test func(*testing.T, *harness.Scenario)) {
	t.Parallel()
	for _, program := range programs {
		t.Run(program.Name(), func(t *testing.T) {
			t.Parallel()
			harness.Pace(t)
			test(t, harness.New(t, program, args...))
		})
	}
}

// forEachCase is forEach for each entry of a table.
func forEachCase[Case any](t *testing.T, programs []harness.Program, args []string, cases map[string]Case, test func(*testing.T, *harness.Scenario, Case)) {
	t.Parallel()
	for name, tc := range cases {
		t.Run(name, func(t *testing.T) {
			forEach(t, programs, args, func(t *testing.T, s *harness.Scenario) { test(t, s, tc) })
		})
	}
}

func only(program harness.Program) []harness.Program { return []harness.Program{program} }
