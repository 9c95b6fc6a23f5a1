//go:build soak

package soak

import (
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

func TestHandovers(t *testing.T) {
	// No step waits as long as the retry period, so each handover is by watch.
	s := harness.New(t, harness.DemoOperator, harness.Timings(10*time.Minute, 9*time.Minute, 4*time.Minute)...)
	s.Churn()
	leader := s.Leader("r0")
	var took []time.Duration
	for i := 1; i <= *handovers; i++ {
		successor := s.Standby(fmt.Sprint("r", i))
		signalled := leader.Send(syscall.SIGTERM)
		// A change of leader in the status is work that is always waiting.
		first := successor.Awaits(signalled, proxy.Resource("configmaps"), proxy.Write, proxy.Succeeded)
		took = append(took, first.Reached.Sub(signalled))
		leader.Exits(0)
		s.Must(leader.Close())
		leader = successor
		if i%100 == 0 {
			t.Logf("%d handovers", i)
		}
	}
	s.Settle()

	if terms := len(s.History().Terms()); terms != *handovers+1 {
		t.Errorf("there were %d terms, want %d", terms, *handovers+1)
	}
	slices.Sort(took)
	t.Logf("TERM to the successor's first write: median %v, p99 %v, worst %v", took[len(took)/2], took[len(took)*99/100], took[len(took)-1])
}
