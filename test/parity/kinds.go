package parity

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/test/harness"
)

// HandOverKinds returns the time from TERM until the successor's controller for each of so
// many kinds has reconciled, and the number of warnings that it logged meanwhile. The kinds
// must exist, with an object each: Kind0 to Kind9 in group0.example.com, and so on.
//
// If limited is set, the successor gets a tenth of one CPU from just before the TERM.
func HandOverKinds(t harness.T, setup Setup, kinds int, limited bool) (took time.Duration, warnings int) {
	tr := newTrial(t, setup)
	tr.Must(tr.Grant(tr.Context(), schema.GroupResource{Group: "*", Resource: "*"}, "list", "watch"))
	tr.with(fmt.Sprint("--kinds=", kinds))
	a := tr.Leader("a")
	a.Logs("Reconciled every kind")

	b := tr.Add("b")
	if limited {
		b.Spec.Env = []string{"GOMAXPROCS=1"}
	}
	tr.awaitCampaign(b.Start())
	if limited {
		defer limitCPU(b)()
	}
	sent := a.Send(syscall.SIGTERM)
	took = b.Logs("Reconciled every kind").Time.Sub(sent)
	for _, line := range b.Lines() {
		if line.Time.After(sent) && (strings.HasPrefix(line.Msg, "Warning") || strings.HasPrefix(line.Msg, "Cannot")) {
			warnings++
		}
	}
	return took, warnings
}

// limitCPU lets a process run for 10 ms in every 100, as a limit of 100m does with a busy one.
// It needs no privileges, and is harsher than a real limit, which does not count idle time.
func limitCPU(r *harness.Actor) (lift func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for sleep.For(ctx, 10*time.Millisecond) && r.Signal(syscall.SIGSTOP) == nil {
			sleep.For(ctx, 90*time.Millisecond)
			_ = r.Signal(syscall.SIGCONT) // the next round notices if it has exited
		}
	})
	return func() { cancel(); running.Wait() }
}
