package parity

import (
	"fmt"
	"syscall"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

// The adapter lets a reconcile finish for five seconds. Both calls are shorter than a lease.
const (
	shortCall = 3 * time.Second
	longCall  = 8 * time.Second
)

var outsideFaults = []Fault{
	{Name: "TERM in an outside call of 3 s", run: outsideCall(false, shortCall)},
	{Name: "TERM in an outside call of 8 s", run: outsideCall(false, longCall)},
	{Name: "TERM in an outside call of 3 s, with ReleaseOnCancel", run: outsideCall(true, shortCall)},
	{Name: "TERM in an outside call of 8 s, with ReleaseOnCancel", run: outsideCall(true, longCall)},
}

// In outsideCall a reconcile is waiting for a service that goes on if its caller leaves. It
// returns the time until the successor repeats that call. The adapter may let the call
// overlap the next term only where the stock manager is seen to do so too.
func outsideCall(releaseOnCancel bool, takes time.Duration) func(*trial) time.Duration {
	return func(tr *trial) time.Duration {
		service := tr.Outside()
		tr.with(fmt.Sprint("--release-on-cancel=", releaseOnCancel))
		a := tr.Leader("a", "--outside="+service.URL("a"))
		b := tr.standby("b", "--outside="+service.URL("b"))
		service.Take(takes)
		tr.Edit("disk")
		service.Await("a")
		service.Take(0)
		sent := a.Send(syscall.SIGTERM)
		took := service.Await("b").Began.Sub(sent)
		b.Awaits(ever, proxy.Claim, proxy.Succeeded)

		switch overlap := harness.CheckCalls(tr.History().Terms(), service.Calls()); {
		case releaseOnCancel && takes == longCall:
			// The option is the program's word that a cancelled reconcile leaves nothing running.
			tr.Unchecked = true
			if !tr.adapter && overlap == nil {
				tr.t.Errorf("the stock manager did not overlap, so the adapter must not either")
			}
		case releaseOnCancel && !tr.adapter:
			// Whether it overlaps depends on when its standby polls.
		case overlap != nil:
			tr.t.Errorf("%v", overlap)
		}
		return took
	}
}
