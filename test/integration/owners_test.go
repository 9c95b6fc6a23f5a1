package integration

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

// forEachReaper runs a test on client-go and on the adapter. The checker of
// [harness.Owners] makes the assertions that matter most.
func forEachReaper(t *testing.T, test func(*testing.T, *harness.Scenario, *harness.Owners)) {
	t.Parallel()
	for _, form := range []string{"client-go", "adapter"} {
		t.Run(form, func(t *testing.T) {
			t.Parallel()
			harness.Pace(t)
			s := harness.New(t, harness.Reaper, append([]string{"--form=" + form}, lasting...)...)
			test(t, s, s.Owners())
		})
	}
}

func TestExpiredContinueTokenLosesNoOwner(t *testing.T) {
	forEachReaper(t, func(t *testing.T, s *harness.Scenario, owners *harness.Owners) {
		var names []string
		for n := range 510 { // a page has 500
			names = append(names, fmt.Sprintf("owner-%03d", n))
		}
		owners.Create(names...)
		owners.Child(names[len(names)-1])
		reaped := owners.Child("zombie")

		a := s.Add("a")
		a.Spec.Env = []string{"KUBE_FEATURE_WatchListClient=false"}
		a.Proxy.Inject(proxy.Fail(http.StatusGone, "the continue token is too old").Once(), func(r proxy.Request) bool {
			return strings.Contains(r.URI, "continue=")
		})
		expired := a.Start().Awaits(ever, proxy.Faulted)
		// The pager takes whatever comes next for the whole collection.
		if retry := a.Awaits(expired.Arrived, proxy.Resource("widgets"), proxy.Not(proxy.Faulted)); strings.Contains(retry.URI, "limit=") {
			t.Errorf("the pager's retry was limited: %s", retry)
		}
		a.Awaits(ever, reaped)
	})
}

func TestOwnersThatCannotBeReadAreNotTakenForMissing(t *testing.T) {
	t.Parallel()
	for name, setReadable := range map[string]func(*harness.Owners, bool){
		"not served": (*harness.Owners).Serve,
		"forbidden":  (*harness.Owners).Allow,
	} {
		t.Run(name, func(t *testing.T) {
			forEachReaper(t, func(_ *testing.T, s *harness.Scenario, owners *harness.Owners) {
				a := s.Start("a")
				a.Awaits(ever, owners.Child("first-zombie"))
				// The standby cannot win until the old leader is gone and the owner exists.
				b := s.Add("b", "--catch-up-timeout=5s")
				letIn := b.Proxy.Inject(proxy.Stall(), proxy.Claim)
				a.Send(syscall.SIGTERM)
				a.Exits(0)
				b.Start().Awaits(ever, proxy.Faulted)

				setReadable(owners, false)
				b.Proxy.Cut() // a watch outlives its permission
				b.Awaits(ever, proxy.Resource("widgets"), proxy.Answered, proxy.Not(proxy.Succeeded))
				owners.Create("late")
				owners.Child("late")
				reaped := owners.Child("zombie")
				letIn()

				// On client-go the leader gives up. Under the adapter its reads fail.
				s.Eventually(func(context.Context) error {
					readFailed := slices.ContainsFunc(b.Lines(), func(l replica.Line) bool { return l.Msg == "Cannot read an owner" })
					if readFailed || b.Exited() || len(s.Recorder.Requests(reaped)) > 0 {
						return nil
					}
					return errors.New("the new leader has neither given up nor failed to read")
				})
				s.Never("it acted on a cache that was not proved", reaped)
				setReadable(owners, true)
				if b.Exited() {
					b.Awaits(ever, proxy.Release, proxy.Succeeded)
					s.Start("c")
				}
				s.Await(ever, reaped)
			})
		})
	}
}
