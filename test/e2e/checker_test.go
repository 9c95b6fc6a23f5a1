package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/test/harness"
)

// parseHistory makes a history from steps that are one second apart.
func parseHistory(script string) (h history) {
	now := moment{seen: time.Now()}
	lease := func(holder string, seconds int32) {
		spec := coordinationv1.LeaseSpec{HolderIdentity: &holder, LeaseDurationSeconds: &seconds}
		h.leases = append(h.leases, version[*coordinationv1.Lease]{moment: now, object: &coordinationv1.Lease{Spec: spec}})
	}
	declareDead := func(holder string) {
		h.leases[len(h.leases)-1].object.Annotations = map[string]string{harness.HolderAnnotation: fmt.Sprintf(`{"identity":%q,"dead":true}`, holder)}
	}
	configMap := func(key, value string) version[*corev1.ConfigMap] {
		return version[*corev1.ConfigMap]{moment: now, object: &corev1.ConfigMap{Data: map[string]string{key: value}}}
	}
	pod := func(name string, state corev1.ContainerStateTerminated) {
		h.pods = append(h.pods, version[*corev1.Pod]{moment: now, object: &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Status:     corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{State: corev1.ContainerState{Terminated: &state}}}},
		}})
	}
	for step := range strings.SplitSeq(script, ", ") {
		now = moment{now.revision + 1, now.seen.Add(time.Second)}
		switch verb, arg, _ := strings.Cut(step, " "); verb {
		case "claim":
			lease(arg, 15)
		case "shorten":
			lease(arg, 1)
			declareDead(arg)
		case "free":
			lease("", 1)
			declareDead(arg)
		case "release":
			lease("", 1)
		case "wait":
			now.seen = now.seen.Add(15 * time.Second)
		case "status":
			h.statuses = append(h.statuses, configMap(leaderKey, arg))
		case "copy":
			h.copies = append(h.copies, configMap(countKey, arg))
		case "exit":
			pod(arg, corev1.ContainerStateTerminated{ContainerID: "first", FinishedAt: metav1.NewTime(now.seen)})
		case "unknown":
			pod(arg, corev1.ContainerStateTerminated{Reason: "ContainerStatusUnknown"})
		default:
			panic("unknown step " + step)
		}
	}
	return h
}

func TestTheCheckerFindsSecondWriters(t *testing.T) {
	for script, want := range map[string]string{
		"claim a, status a, copy 1, release, claim b, status b, copy 2": "<nil>",
		"claim a, wait, claim b":                      "<nil>",
		"claim a, exit a, claim b":                    "<nil>",
		"claim a, shorten a, free a, claim b, exit a": "<nil>",

		"claim a, claim b":                 "taken from a",
		"claim a, wait, claim a, claim b":  "taken from a",
		"claim a, claim b, exit a":         "taken from a",
		"claim a, exit b, claim b":         "taken from a",
		"claim a, unknown a, claim b":      "taken from a",
		"exit a, claim a, exit a, claim b": "taken from a",
		"claim a, shorten a, claim b":      "taken from a",
		"claim a, free a, claim b":         "taken from a",
		"claim a, wait, claim b, status a": "a wrote in the term of b",
		"claim a, release, copy 1":         "nobody held the Lease",
		"claim a, copy 2, copy 1":          "went back",
	} {
		if got := fmt.Sprint(parseHistory(script).check()); !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", script, got, want)
		}
	}
}
