//go:build e2e

package e2e

import (
	"context"
	"errors"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

func TestPodDeletion(t *testing.T) {
	in := install(t)
	leader, _ := in.settled()
	must(t, client.CoreV1().Pods(in.namespace).Delete(running, leader.pod(), metav1.DeleteOptions{}))
	in.stepsDown(leader)
	if death := in.exit(leader.pod(), leader.claim); death.ExitCode != 0 {
		t.Errorf("the leader exited with %d: %s", death.ExitCode, death.Message)
	}
}

// rollOut replaces both Pods. Each old leader must release, with a ready standby at all times.
func (in *installation) rollOut() history {
	t := in.t
	leader, standby := in.settled()
	old, before := sets.New(leader.pod(), standby), len(in.recorder.history().pods)
	must(t, errorOf(client.AppsV1().Deployments(in.namespace).Patch(running, in.deployment, types.MergePatchType,
		[]byte(`{"spec":{"template":{"metadata":{"annotations":{"rollout":"second"}}}}}`), metav1.PatchOptions{})))

	for old.Has(leader.pod()) {
		leader = in.stepsDown(leader)
	}
	h := in.await("the old Pods have gone", func(h history) bool { return !sets.KeySet(h.livePods()).HasAny(old.UnsortedList()...) })
	for i := before; i <= len(h.pods); i++ {
		ready := 0
		for _, pod := range (history{pods: h.pods[:i]}).livePods() {
			if isReady(pod) {
				ready++
			}
		}
		if ready < 2 {
			t.Fatalf("at %s there was no ready standby", h.pods[i-1].moment)
		}
	}
	return h
}

func TestRollout(t *testing.T) {
	h := install(t).rollOut()
	used := sets.New[string]()
	for _, pod := range h.livePods() {
		used.Insert(pod.Spec.NodeName)
	}
	usable := usableNodes(t)
	t.Logf("the replicas are on %d of %d usable nodes", len(used), usable)
	if len(used) < min(usable, 2) {
		t.Error("the replicas share a node")
	}
}

func usableNodes(t *testing.T) int {
	nodes, err := client.CoreV1().Nodes().List(running, metav1.ListOptions{})
	must(t, err)
	return len(slices.DeleteFunc(nodes.Items, func(node corev1.Node) bool {
		return slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Effect != corev1.TaintEffectPreferNoSchedule })
	}))
}

// This is what a drain does to a node that has both replicas.
func TestEviction(t *testing.T) {
	in := install(t)
	leader, standby := in.settled()
	evict := func(pod string) error {
		return client.CoreV1().Pods(in.namespace).EvictV1(running, &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: in.namespace, Name: pod}})
	}
	awaitBudget := func() {
		must(t, retry(running, func(ctx context.Context) error {
			budget, err := client.PolicyV1().PodDisruptionBudgets(in.namespace).Get(ctx, in.budget, metav1.GetOptions{})
			if err == nil && budget.Status.DisruptionsAllowed == 0 {
				return errors.New("the budget allows no eviction")
			}
			return err
		}))
	}

	awaitBudget()
	must(t, evict(leader.pod()))
	if err := evict(standby); !apierrors.HasStatusCause(err, policyv1.DisruptionBudgetCause) {
		t.Fatalf("evicting the last replica: got %v, want the budget to refuse", err)
	}
	in.stepsDown(leader)

	// The drain can go on once the replacement is ready.
	leader, _ = in.settled()
	awaitBudget()
	must(t, evict(leader.pod()))
	in.stepsDown(leader)
}
