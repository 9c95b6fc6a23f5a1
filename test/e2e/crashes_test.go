//go:build e2e

package e2e

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/test/harness"
)

var (
	openShiftTimings = withFlags("--leader-elect-profile=openshift")
	hungLoop         = withFlags("--drain-delay=1h")
	noStateDir       = withoutFlag("--leader-elect-state-dir")
	noPodWatch       = withoutFlag(harness.WatchHolderPod)
)

// The kubelet restarts a container at once after its first crash, so the new
// container's proof races the kubelet's report unless a case takes one of them away.
func TestKILL(t *testing.T) {
	for _, c := range []struct {
		name    string
		options []option
		want    []cause
	}{
		{"as deployed", nil, []cause{reported, restarted}},
		{"at OpenShift timings", []option{openShiftTimings}, []cause{reported, restarted}},
		{"on the report alone", []option{openShiftTimings, noStateDir}, []cause{reported}},
	} {
		t.Run(c.name, func(t *testing.T) {
			in := install(t, c.options...)
			leader, standby := in.settled()
			in.takesOver(standby, leader, in.crash(leader.pod(), "kill"), c.want...)
		})
	}
}

func TestOutOfMemory(t *testing.T) {
	in := install(t, openShiftTimings, func(c *corev1.Container) {
		c.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("128Mi")}
	})
	leader, standby := in.settled()
	death := in.crash(leader.pod(), "allocate")
	if death.Reason != "OOMKilled" {
		t.Errorf("the kubelet gives the reason %q, want OOMKilled", death.Reason)
	}
	in.takesOver(standby, leader, death, reported, restarted)
}

// A replica that crashes again and again must not win its own Lease back each time,
// and keep a healthy standby waiting through the kubelet's backoff.
func TestCrashLoopOfOneReplica(t *testing.T) {
	in := install(t, openShiftTimings, noPodWatch)
	first, standby := in.settled()
	in.takesOver(standby, first, in.crash(first.pod(), "kill"), restarted)

	second, _ := in.settled()
	for range 2 {
		in.crash(first.pod(), "kill")
		if leader, _ := in.settled(); leader.holder != second.holder {
			t.Fatalf("the Lease went from %s to %s", second.holder, leader.holder)
		}
	}
}

// From the third crash on, the leader is a restarted container, whose Pod has reported
// its predecessor's exit all along. The kubelet then also waits before it restarts
// the container, so only its report can explain a takeover.
func TestCrashLoopOfEveryLeader(t *testing.T) {
	in := install(t, openShiftTimings)
	for _, want := range [][]cause{{reported, restarted}, {reported, restarted}, {reported}, {reported}} {
		leader, standby := in.settled()
		in.takesOver(standby, leader, in.crash(leader.pod(), "kill"), want...)
	}
}

// A hung loop keeps the Lease from being released, so the standby needs the report.
func TestHungLoop(t *testing.T) {
	in := install(t, openShiftTimings, hungLoop, withFlags("--shutdown-timeout=5s"))
	leader, _ := in.settled()
	must(t, client.CoreV1().Pods(in.namespace).Delete(running, leader.pod(), metav1.DeleteOptions{}))

	death := in.exit(leader.pod(), leader.claim)
	t.Logf("exit code %d, termination message %q", death.ExitCode, death.Message)
	// The kubelet falls back to the end of the log, which is JSON and names the loop too.
	if death.ExitCode != 1 || !strings.Contains(death.Message, "mirror") || strings.Contains(death.Message, `"msg":`) {
		t.Error("want exit code 1, and a message of the operator's own that names the loop mirror")
	}
	in.report(in.handover(leader, reported), "the kubelet's report", death.moment)
}

// A forced deletion removes the Pod without waiting for the kubelet. The hung loop
// goes on writing meanwhile, as a process on an unreachable node might.
func TestForcedDeletionIsNoProof(t *testing.T) {
	in := install(t, hungLoop)
	leader, _ := in.settled()
	must(t, client.CoreV1().Pods(in.namespace).Delete(running, leader.pod(), *metav1.NewDeleteOptions(0)))

	next := in.handover(leader, expired)
	in.report(next, "the last renewal", next.from.renewal)
	h := in.recorder.history()
	for _, pod := range h.pods {
		if pod.deleted && pod.object.Name == leader.pod() {
			t.Logf("from the Pod's removal, %s to its last write and %s to the claim",
				last(h.writesIn(next.from)).since(pod.moment), next.to.claim.since(pod.moment))
		}
	}
}
