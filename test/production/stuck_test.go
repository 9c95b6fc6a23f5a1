package production

import (
	"syscall"
	"testing"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

func TestStuckWorkIsNamedWhileItIsStuck(t *testing.T) {
	s := parallel(t, lasting...)
	a := s.Leader("a", "--work-warn-after=2s")
	lift := a.Proxy.Inject(proxy.Stall(), s.Copy)
	s.Edit("blocked", s.Target)

	contains(t, a.Says("Work is stuck", s.Target+"/blocked").Fields["stack"], "cmd/demo-operator")
	contains(t, page(t, a, "/debug/lifecycle"), "STUCK WORK", "mirror/worker-")
	contains(t, page(t, a, "/metrics"), "\nstepdown_stuck_work_items 1\n")
	lift()
	a.Logs("Stuck work has finished", "item", s.Target+"/blocked")
	s.Settle()
}

// The lease outlasts the test, so each successor proves a release.
func TestALeaderStepsDownOnHangupAndWithABrokenLog(t *testing.T) {
	s := parallel(t, lasting...)
	a, b := s.Leader("a"), s.Standby("b")
	a.Send(syscall.SIGHUP)
	a.Exits(0)
	b.Works()

	c := s.Standby("c")
	b.CloseLog()
	b.Send(syscall.SIGTERM)
	b.Exits(0)
	c.Works()

	d := s.Standby("d")
	defer c.BlockLog()()
	c.Send(syscall.SIGTERM)
	c.Exits(0)
	d.Works()
}
