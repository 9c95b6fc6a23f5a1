package parity

import (
	"os"
	"syscall"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

var processFaults = []Fault{
	{Name: "the winner's log is blocked", run: blockedLog},
	{Name: "the leader's log is closed at TERM", run: closedLog},
}

// In blockedLog either the winner works without its log, or a healthy replica
// takes over from it.
func blockedLog(tr *trial) time.Duration {
	a, b := tr.pair()
	b.BlockLog()
	work := tr.leaveWork(a)
	sent := a.Send(syscall.SIGTERM)
	b.Awaits(sent, proxy.Claim, proxy.Succeeded)
	tr.Start("c")
	return tr.Await(ever, work...).Answered.Sub(sent)
}

func closedLog(tr *trial) time.Duration {
	a, _ := tr.pair()
	a.CloseLog()
	return tr.stepsDown(a, syscall.SIGTERM)
}

// stepsDown is handOver for a signal that kills the stock manager outright. The
// adapter must release the Lease and exit cleanly.
func (tr *trial) stepsDown(leader *harness.Actor, sig os.Signal) time.Duration {
	took := tr.handOver(leader, sig)
	if tr.adapter {
		leader.Exits(0)
		leader.Awaits(ever, proxy.Release, proxy.Succeeded)
	}
	return took
}
