// Package integration runs the operators as real processes against a real API
// server. Order is asserted from the server's side, and the checker of package
// history judges every test.
package integration

import (
	"slices"
	"testing"
	"time"

	"github.com/stepdown/stepdown/test/controlplane"
	"github.com/stepdown/stepdown/test/replica"
	"github.com/stepdown/stepdown/test/scenario"
)

// unruly is an operator that misbehaves on request.
const unruly replica.Program = "test/integration/unruly"

var operators = []replica.Program{replica.DemoOperator, replica.ControllerRuntime}

const (
	leaseDuration = 8 * time.Second
	// renewalsPerLease is how many renewals take longer than leaseDuration.
	renewalsPerLease = 10
)

// A step of a scenario fails after 100 s. Timings beyond that turn "without
// waiting for expiry" into something that a test can assert with no stopwatch.
var (
	// expiring is for tests that wait for a lease to run out.
	expiring = scenario.Timings(leaseDuration, 6*time.Second, time.Second)
	// lasting never runs out.
	lasting = scenario.Timings(10*time.Minute, 9*time.Minute, time.Second)
	// unhurried never even renews or polls, so only a watch can bring news.
	unhurried = scenario.Timings(10*time.Minute, 9*time.Minute, 4*time.Minute)
)

// stubborn makes the mirror loop ignore its contexts, so that only the guard
// stands between a deposed leader and the server.
const stubborn = "--drain-delay=1h"

// ever is the time since which everything has happened.
var ever time.Time

func TestMain(m *testing.M) {
	scenario.Main(m, controlplane.Options{}, append(slices.Clone(operators), unruly)...)
}

// forEach tells a story once for each program, in parallel with every other.
func forEach(t *testing.T, programs []replica.Program, args []string, story func(*testing.T, *scenario.Scenario)) {
	t.Parallel()
	for _, program := range programs {
		t.Run(program.Name(), func(t *testing.T) {
			t.Parallel()
			pace(t)
			story(t, scenario.New(t, program, args...))
		})
	}
}

// forEachCase is forEach for each entry of a table.
func forEachCase[Case any](t *testing.T, programs []replica.Program, args []string, cases map[string]Case, story func(*testing.T, *scenario.Scenario, Case)) {
	t.Parallel()
	for name, tc := range cases {
		t.Run(name, func(t *testing.T) {
			forEach(t, programs, args, func(t *testing.T, s *scenario.Scenario) { story(t, s, tc) })
		})
	}
}

func only(program replica.Program) []replica.Program { return []replica.Program{program} }
