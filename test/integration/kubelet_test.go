package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

const (
	quietPeriod = 500 * time.Millisecond
	inDoubt     = "Cannot tell from the holder's Pod"
)

var pods = proxy.Resource("pods")

// A pod adds test steps to a stand-in kubelet.
type pod struct {
	*harness.Kubelet
	s    *harness.Scenario
	name string
}

func newPod(s *harness.Scenario, name string, opts harness.PodOptions) pod {
	k, err := s.NewKubelet(s.Context(), name, opts)
	s.Must(err)
	return pod{k, s, name}
}

// start starts the Pod's next container, and does not report it.
func (p pod) start(args ...string) *harness.Actor {
	r := p.s.Add(fmt.Sprint(p.name, "-", len(p.s.Replicas())), append(args, harness.WatchHolderPod)...)
	p.s.Must(p.Start(r.Replica))
	return r
}

func (p pod) report() time.Time {
	sent, err := p.Report(p.s.Context())
	p.s.Must(err)
	return sent
}

// lead starts a container that wins the Lease, and names itself there.
func (p pod) lead(args ...string) *harness.Actor {
	r := p.start(args...)
	p.report()
	r.Works()
	p.s.Must(harness.AwaitNamed(p.s.Context(), r.Replica, p.ContainerID()))
	harness.AwaitNextSecond()
	return r
}

// watcher starts a standby that is in no Pod itself, and waits until it watches the holder's.
func watcher(s *harness.Scenario) *harness.Actor {
	r := s.Standby("standby", harness.WatchHolderPod)
	r.Awaits(ever, pods, proxy.Verb("watch"), proxy.Succeeded)
	return r
}

// The holder is in another namespace than the Lease, and has a sidecar.
func TestStandbyTakesOverOnTheKubeletsReport(t *testing.T) {
	forEach(t, operators, unhurried, func(t *testing.T, s *harness.Scenario) {
		s.Must(s.AllowWatchingPods(s.Context()))
		a := newPod(s, "a", harness.PodOptions{Namespace: s.Target, Sidecar: true})
		a.lead("--leader-elect-container-name="+harness.MainContainer, "--namespace="+s.Namespace)
		standby := watcher(s)

		a.Kill()
		reported := a.report()
		standby.Works()
		if claim := standby.Awaits(ever, proxy.Claim); claim.Arrived.Sub(reported) < quietPeriod {
			t.Errorf("the standby claimed the Lease %v after the report, within the quiet period", claim.Arrived.Sub(reported))
		} else if note, ok := claim.Sent.Lease.Annotations[harness.HolderAnnotation]; ok {
			t.Errorf("the standby left the dead holder's annotation in place: %s", note)
		}
		standby.Logs("Handover complete", "cause", "proved-dead")
		standby.Says("cannot follow this container", "POD_UID")
		if reads := s.Recorder.Requests(standby.Sent, pods); len(reads) > 2*len(s.Recorder.Requests(standby.Sent, proxy.Lease, proxy.Verb("watch"))) {
			t.Errorf("the standby polled the Pod: %v", reads)
		}
		s.Settle()
	})
}

// The holder does not see these changes of its Pod, so it cannot contradict them.
func TestMisleadingPodStatusIsNoProof(t *testing.T) {
	forEach(t, only(harness.DemoOperator), lasting, func(_ *testing.T, s *harness.Scenario) {
		s.Must(s.AllowWatchingPods(s.Context()))
		a := newPod(s, "a", harness.PodOptions{Sidecar: true})
		holder := a.lead("--leader-elect-container-name=" + harness.MainContainer)
		blind(holder)
		standby := watcher(s)

		a.RestartSidecar()
		a.report()
		a.LoseTrack()
		a.report()
		standby.Says(inDoubt, "neither as running nor as seen to exit")
		s.Must(a.ForceDelete(s.Context()))
		standby.Says(inDoubt, "has been deleted")
		newPod(s, "a", harness.PodOptions{})
		standby.Says(inDoubt, "another UID")

		holder.Renews(2)
		s.Never("the standby tried for the Lease", standby.Sent, proxy.Claim)
		s.Settle()
	})
}

// blind keeps r from learning of changes to Pods, even through a new connection.
func blind(r *harness.Actor) (lift func()) {
	liftWatch := r.Proxy.Inject(proxy.Lag(proxy.UntilLifted), pods)
	liftGet := r.Proxy.Inject(proxy.Delay(proxy.UntilLifted), pods, proxy.Verb("get"))
	return func() {
		liftGet()
		liftWatch()
	}
}

func TestStaleStatusAfterARestartIsNoProof(t *testing.T) {
	forEach(t, only(harness.DemoOperator), lasting, func(_ *testing.T, s *harness.Scenario) {
		s.Must(s.AllowWatchingPods(s.Context()))
		a := newPod(s, "a", harness.PodOptions{})
		a.start("--leader-elect-resource-name=elsewhere")
		a.report()
		previous := a.ContainerID()
		a.Kill()

		holder := a.start()
		holder.Works()
		s.Must(harness.AwaitNamed(s.Context(), holder.Replica, previous))
		lift := blind(holder)
		standby := watcher(s)
		a.report()
		standby.Says(inDoubt, "finished before the holder started")
		holder.Renews(2)
		s.Never("the standby tried for the Lease", standby.Sent, proxy.Claim)

		lift()
		s.Must(harness.AwaitNamed(s.Context(), holder.Replica, a.ContainerID()))
		a.Kill()
		a.report()
		standby.Works()
		s.Settle()
	})
}

func TestStandbyInDoubtSaysWhyOnce(t *testing.T) {
	forEach(t, only(harness.DemoOperator), unhurried, func(t *testing.T, s *harness.Scenario) {
		s.Leader("holder", harness.WatchHolderPod)
		standby := s.Standby("standby", harness.WatchHolderPod)
		standby.Says(inDoubt, "does not name its container")

		annotate := func(value string) {
			patch := fmt.Sprintf(`{"metadata":{"annotations":{%q:%q}}}`, harness.HolderAnnotation, value)
			_, err := s.Outsider.CoordinationV1().Leases(s.Namespace).Patch(s.Context(), harness.LeaseName, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
			s.Must(err)
		}
		note := func(identity string) string {
			return fmt.Sprintf(`{"version":1,"identity":%q,"container":{"namespace":"kube-system","pod":"a","podUID":"1","name":"c","id":"1","aliveAt":"2026-01-01T00:00:00Z"}}`, identity)
		}
		holder := s.Await(ever, proxy.Claim).Sent.Holder()
		for _, step := range [][2]string{
			{"{" + strings.Repeat("x", 100_000), "cannot be read"},
			{`{"version":2}`, "format version 2"},
			{note("earlier"), "left by an earlier holder"},
			{note(holder), "grant get and watch on pods"},
		} {
			annotate(step[0])
			standby.Says(inDoubt, step[1])
		}
		s.Never("the standby tried for the Lease", standby.Sent, proxy.Claim)
		if n := strings.Count(standby.Output(), inDoubt); n != 5 {
			t.Errorf("the standby logged %d doubts, want 5", n)
		}
		s.Settle()
		wantShortLines(t, standby)
	})
}
