//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stepdown/stepdown/test/harness"
)

// await returns the first history that satisfies done.
func (in *installation) await(what string, done func(history) bool) (h history) {
	in.t.Helper()
	err := wait.PollUntilContextTimeout(running, 50*time.Millisecond, stepTimeout, true, func(context.Context) (bool, error) {
		h = in.recorder.history()
		for _, pod := range h.livePods() {
			if waiting := containerStatus(pod).State.Waiting; waiting != nil && waiting.Reason == "ImagePullBackOff" {
				return false, fmt.Errorf("the node does not have the image %s: load it with `kind load docker-image`, or set E2E_IMAGE", *image)
			}
		}
		return done(h), nil
	})
	if err != nil {
		in.t.Fatalf("waiting until %s: %v", what, err)
	}
	return h
}

func isReady(pod *corev1.Pod) bool {
	return containerStatus(pod).Ready && pod.DeletionTimestamp == nil
}

// hasWorked reports whether the holder has signed a write in its term.
func (h history) hasWorked(t term) bool {
	return slices.ContainsFunc(h.writesIn(t), func(w write) bool { return w.writer == t.holder })
}

// namesContainerOf reports whether the Lease names the Pod's present container. A
// holder learns that from its Pod's status, which can lag behind its start.
func (h history) namesContainerOf(pod *corev1.Pod) bool {
	return strings.Contains(last(h.leases).object.Annotations[harness.HolderAnnotation], containerStatus(pod).ContainerID)
}

// settled waits until there are just two Pods, both are ready, and one is working.
func (in *installation) settled() (leader term, standby string) {
	in.t.Helper()
	in.await("a leader works and its standby is ready", func(h history) bool {
		pods, terms := h.livePods(), h.terms()
		if len(pods) != 2 || len(terms) == 0 {
			return false
		}
		leader = last(terms)
		for name, pod := range pods {
			if !isReady(pod) {
				return false
			}
			if name != leader.pod() {
				standby = name
			}
		}
		pod := pods[leader.pod()]
		if pod == nil || leader.end.happened() || !h.hasWorked(leader) {
			return false
		}
		return h.namesContainerOf(pod) || !slices.Contains(pod.Spec.Containers[0].Args, harness.WatchHolderPod)
	})
	return leader, standby
}

// crash makes the Pod's container crash as --crash-file does, and waits for the
// kubelet's report.
func (in *installation) crash(pod, how string) exit {
	in.t.Helper()
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:"%s %s"}}}`, crashAnnotation, how, rand.String(8))
	patched, err := client.CoreV1().Pods(in.namespace).Patch(running, pod, types.MergePatchType, patch, metav1.PatchOptions{})
	must(in.t, err)
	death := in.exit(pod, moment{revision: revisionOf(patched)})
	if death.ExitCode != 128+9 {
		in.t.Fatalf("%s exited with %d (%s), and not by KILL", pod, death.ExitCode, death.Reason)
	}
	return death
}

func (in *installation) exit(pod string, after moment) (death exit) {
	in.t.Helper()
	in.await("the kubelet reports an exit in "+pod, func(h history) (ok bool) {
		death, ok = h.exitAfter(pod, after)
		return ok
	})
	return death
}

// A handover leads from one term to the next.
type handover struct {
	from, to   term
	cause      cause
	firstWrite moment
}

// handover waits until the term after from has written. It fails the case unless from
// ended for one of the wanted causes.
func (in *installation) handover(from term, want ...cause) (next handover) {
	in.t.Helper()
	h := in.await("the next leader works", func(h history) bool {
		terms := h.terms()
		i := slices.IndexFunc(terms, func(t term) bool { return t.claim == from.claim })
		if i+1 == len(terms) {
			return false
		}
		next.from, next.to = terms[i], terms[i+1]
		return h.hasWorked(next.to)
	})
	next.cause, next.firstWrite = h.causeOfEnd(next.from), h.writesIn(next.to)[0].moment
	if !slices.Contains(want, next.cause) {
		in.t.Errorf("the Lease of %s was %s, want one of %q", from.pod(), next.cause, want)
	}
	_, account, _ := strings.Cut(in.handoverEvent(next.to), ": cause ")
	in.t.Log("the Event gives the cause", account)
	if !strings.HasPrefix(account, causeInEvents[next.cause]) {
		in.t.Errorf("the Event is wrong: the Lease of %s was %s", from.pod(), next.cause)
	}
	return next
}

var causeInEvents = map[cause]string{released: "released", restarted: "proved-dead", reported: "proved-dead", expired: "expired"}

// handoverEvent returns the new holder's own account of how its term began.
func (in *installation) handoverEvent(t term) (message string) {
	in.t.Helper()
	must(in.t, retry(running, func(ctx context.Context) error {
		events, err := client.CoreV1().Events(in.namespace).List(ctx, metav1.ListOptions{FieldSelector: "reason=LeaderHandover"})
		if err != nil {
			return err
		}
		for _, event := range events.Items {
			if message = event.Message; strings.HasPrefix(message, t.holder) {
				return nil
			}
		}
		return fmt.Errorf("%s has recorded no handover Event", t.holder)
	}))
	return message
}

// report logs a handover's times, counted from an event that led to it.
func (in *installation) report(h handover, event string, at moment) {
	in.t.Helper()
	in.t.Logf("a Lease of %s, %s: from %s, %s to the claim and %s to the first write",
		h.from.duration, h.cause, event, h.to.claim.since(at), h.firstWrite.since(at))
}

// takesOver is handover for a crash, after which the standby must be the one to lead.
func (in *installation) takesOver(standby string, from term, death exit, want ...cause) {
	in.t.Helper()
	h := in.handover(from, want...)
	if h.to.pod() != standby {
		in.t.Errorf("%s took over, and not the standby %s", h.to.pod(), standby)
	}
	in.report(h, "the kubelet's report", death.moment)
}

// stepsDown is handover for a leader that was asked to stop.
func (in *installation) stepsDown(from term) term {
	in.t.Helper()
	h := in.handover(from, released)
	in.report(h, "the release", h.from.end)
	return h.to
}
