package library

import (
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

// scaffold is a scenario with kubebuilder's options, which do not release on cancel.
func scaffold(t *testing.T) (*harness.Scenario, *service) {
	s, svc := widgetScenario(t)
	s.Args = []string{"--release-on-cancel=false", "--with=cert-watcher"}
	defineWidgets(s)
	return s, svc
}

// pair returns a leader that is at work and a standby, both with these arguments.
func (svc *service) pair(args ...string) (leader, standby *harness.Actor) {
	leader, _ = svc.start("a", args...)
	paints(svc.s, leader, "first")
	standby, _ = svc.start("b", args...)
	standby.Awaits(ever, proxy.Lease, proxy.Answered)
	return leader, standby
}

func TestAScaffoldUnderLoadReleasesBeforeItsServersStop(t *testing.T) {
	s, svc := scaffold(t)
	outside := s.Outside()
	outside.Take(50 * time.Millisecond)
	a, _ := svc.start("a", "--with=outside-call", "--outside="+outside.URL("a"))
	paints(s, a, "first")
	b, _ := svc.start("b")
	letGo := a.Proxy.Inject(proxy.Delay(proxy.UntilLifted), proxy.Release)
	for n := range 20 {
		if changeSettings(s, time.Now().String()); n == 10 {
			outside.Await("a")
			a.Send(syscall.SIGTERM)
		}
	}
	a.Awaits(ever, proxy.Release)
	// A release that has to come last is sent only when the servers have stopped.
	if _, _, err := a.Get(s.Context(), replica.Probes, "/livez"); err != nil {
		t.Errorf("the leader's servers stopped before its release: %v", err)
	}
	letGo()
	a.Exits(0)
	paints(s, b, "second")
	stop(b)
}

// The checker of the outside service fails the test if calls of two replicas overlap.
func TestAReconcilesOutsideCallEndsBeforeTheSuccessorBegins(t *testing.T) {
	t.Parallel()
	for takes, releases := range map[time.Duration]bool{2 * time.Second: true, 8 * time.Second: false} {
		t.Run(takes.String(), func(t *testing.T) {
			s, svc := scaffold(t)
			outside := s.Outside()
			a, _ := svc.start("a", "--with=outside-call", "--outside="+outside.URL("a"))
			paints(s, a, "first")
			b, _ := svc.start("b", "--with=outside-call", "--outside="+outside.URL("b"))
			outside.Await("a") // for the settings as they were
			outside.Take(takes)
			changed := time.Now()
			changeSettings(s, "new")
			outside.Await("a", func(call harness.Call) bool { return call.Began.After(changed) })
			outside.Take(0)
			stop(a)
			outside.Await("b")
			if released := len(s.Recorder.Requests(a.Sent, proxy.Release)) > 0; released != releases {
				t.Errorf("the Lease was released: %v", released)
			}
			if !releases {
				a.Says("left to expire", "settings in controller work")
			}
			stop(b)
		})
	}
}

func TestAReconcilesWriteAroundTheGuardLandsBeforeTheRelease(t *testing.T) {
	s, svc := scaffold(t)
	a, b := svc.pair("--with=second-config")
	a.Awaits(ever, proxy.Object(s.Namespace, "around"), proxy.Answered) // for the settings as they were
	a.Proxy.Inject(proxy.Delay(2*time.Second), proxy.Resource("configmaps"), proxy.Write)
	changeSettings(s, "new")
	a.Awaits(ever, proxy.Faulted)
	stop(a)
	write := a.Awaits(ever, proxy.Faulted, proxy.Answered)
	if release := a.Awaits(ever, proxy.Release); release.Arrived.Before(write.Answered) {
		t.Errorf("%s came before %s", release, write)
	}
	a.Says("around the guard")
	paints(s, b, "second")
	stop(b)
}

func TestAWriteInsideDoIsNoBypass(t *testing.T) {
	s, svc := scaffold(t)
	a, _ := svc.start("a", "--with=second-config-in-do")
	a.Awaits(ever, proxy.Object(s.Namespace, "around"), proxy.Answered)
	stop(a)
	for _, line := range a.Lines() {
		if strings.Contains(line.Msg, "around the guard") {
			t.Errorf("it logged %s", line.Raw)
		}
	}
}

func TestAGoroutineThatNothingStopsEndsBeforeTheSuccessorBegins(t *testing.T) {
	t.Parallel()
	for _, feature := range []string{"stray", "elected-goroutine"} {
		t.Run(feature, func(t *testing.T) {
			s, svc := scaffold(t)
			// It can write between the release and the exit, which is why the successor waits.
			s.Unchecked = true
			a, b := svc.pair("--with="+feature, "--linger=1s", "--release-on-cancel=true")
			a.Awaits(ever, proxy.Object(s.Namespace, "around"))
			stop(a)
			a.Awaits(ever, proxy.Release)
			first := b.Awaits(ever, proxy.Claim, proxy.Succeeded)
			s.Never("the old leader wrote in its successor's term", a.Sent, proxy.Write, proxy.Resource("configmaps"),
				func(r proxy.Request) bool { return r.Arrived.After(first.Arrived) })
			stop(b)
		})
	}
}

func TestAHangupIsLeftToTheProgram(t *testing.T) {
	s, svc := scaffold(t)
	a, _ := svc.start("a", "--with=reload")
	a.Send(syscall.SIGHUP)
	a.Logs("Reloaded")
	paints(s, a, "first")
	stop(a)
}

func TestEveryLineGoesToTheProgramsLogger(t *testing.T) {
	s, svc := scaffold(t)
	a, _ := svc.start("a", "--with=bare-write")
	a.Says("Tried to write", "Unguarded()")
	paints(s, a, "first")
	alone, _ := svc.start("alone", "--leader-elect=false")
	alone.Says("Leader election is off")
	stop(alone)
	stop(a)
	for _, line := range slices.Concat(a.Lines(), alone.Lines()) {
		if line.Raw[0] != '{' {
			t.Errorf("this line is klog's: %s", line.Raw)
		}
	}
}
