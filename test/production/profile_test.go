package production

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

const (
	openShiftGroup  = "config.openshift.io"
	crds            = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/"
	infrastructures = "infrastructures." + openShiftGroup

	infrastructureCRD = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: infrastructures.config.openshift.io}
spec:
  group: config.openshift.io
  scope: Cluster
  names: {kind: Infrastructure, plural: infrastructures}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}`
)

func applyAt(ctx context.Context, path, manifest string) error {
	return admin().Discovery().RESTClient().Patch(types.ApplyPatchType).AbsPath(path).Param("fieldManager", "test").Body([]byte(manifest)).Do(ctx).Error()
}

func servesOpenShift() (served bool, err error) {
	groups, err := admin().Discovery().ServerGroups()
	return err == nil && slices.ContainsFunc(groups.Groups, func(g metav1.APIGroup) bool { return g.Name == openShiftGroup }), err
}

// poseAsOpenShift changes the whole cluster, so the test must not be parallel.
func poseAsOpenShift(t *testing.T) {
	must(t, applyAt(t.Context(), crds+infrastructures, infrastructureCRD))
	t.Cleanup(func() {
		must(t, admin().Discovery().RESTClient().Delete().AbsPath(crds+infrastructures).Do(context.Background()).Error())
		eventually(t, "the group has left discovery", func(context.Context) bool {
			served, err := servesOpenShift()
			return !served && err == nil
		})
	})
	eventually(t, "the group is in discovery", func(context.Context) bool {
		served, _ := servesOpenShift()
		return served
	})
}

func setTopology(t *testing.T, topology string) {
	must(t, applyAt(t.Context(), "/apis/"+openShiftGroup+"/v1/infrastructures/cluster",
		"{apiVersion: "+openShiftGroup+"/v1, kind: Infrastructure, metadata: {name: cluster}, status: {controlPlaneTopology: "+topology+"}}"))
}

func addNodes(t *testing.T, n int) {
	nodes := admin().CoreV1().Nodes()
	t.Cleanup(func() {
		must(t, nodes.DeleteCollection(context.Background(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	})
	for range n {
		must(t, errorOf(nodes.Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{GenerateName: "node-"}}, metav1.CreateOptions{})))
	}
}

// The profile, its three timings, the margin for skew, the downtime tolerated and
// the worst takeover.
const (
	kubernetesFigures = "kubernetes 15s 10s 2s 5s 7.5s 15s"
	openShiftFigures  = "openshift 2m17s 1m47s 26s 30s 1m20.5s 2m17s"
	singleNodeFigures = "single-node 4m30s 4m0s 1m0s 30s 2m59.5s 4m30s"
)

// expectTimings checks what a replica says of its timings, and that it acts on it.
func expectTimings(t *testing.T, r *harness.Actor, figures, reason string, warns bool) {
	t.Helper()
	said := r.Logs("Election timings").Fields
	var got []string
	for _, key := range []string{"profile", "leaseDuration", "renewDeadline", "retryPeriod", "clockSkewMargin", "apiDowntimeTolerated", "worstTakeoverAfterCrash"} {
		got = append(got, said[key])
	}
	if strings.Join(got, " ") != figures || !strings.Contains(said["reason"], reason) {
		t.Errorf("it chose %v because %s, want [%s] because %s", got, said["reason"], figures, reason)
	}
	if warned := strings.Contains(r.Output(), "Warning: cannot tell"); warned != warns {
		t.Errorf("it warned: %t, want %t", warned, warns)
	}
	seconds := *r.Awaits(ever, proxy.Claim, proxy.Succeeded).Stored.Lease.Spec.LeaseDurationSeconds
	if recorded := fmt.Sprint(time.Duration(seconds) * time.Second); recorded != said["leaseDuration"] {
		t.Errorf("the Lease is good for %s, want %s", recorded, said["leaseDuration"])
	}
}

var (
	mayReadInfrastructure = allow("get", openShiftGroup, "infrastructures")
	mayListNodes          = allow("list", "", "nodes")
)

func TestProfileOfAPlainCluster(t *testing.T) {
	addNodes(t, 1)
	s := harness.New(t, harness.DemoOperator)
	grant(t, s.Namespace, mayListNodes)
	expectTimings(t, s.Start("a"), kubernetesFigures, "does not serve", false)
}

func TestProfileOnOpenShift(t *testing.T) {
	poseAsOpenShift(t)
	both, nodesOnly := []rbacv1.PolicyRule{mayReadInfrastructure, mayListNodes}, []rbacv1.PolicyRule{mayListNodes}
	for name, tc := range map[string]struct {
		topology        string
		nodes           int
		rules           []rbacv1.PolicyRule
		args            []string
		figures, reason string
	}{
		"a single replica":       {"SingleReplica", 2, both, nil, singleNodeFigures, "SingleReplica"},
		"highly available":       {"HighlyAvailable", 3, both, nil, openShiftFigures, "HighlyAvailable"},
		"hosted, with one node":  {"External", 1, both, nil, openShiftFigures, "External"},
		"forbidden, one node":    {"HighlyAvailable", 1, nodesOnly, nil, singleNodeFigures, "one node"},
		"forbidden, three nodes": {"SingleReplica", 3, nodesOnly, nil, openShiftFigures, "not one"},
		"all forbidden":          {"SingleReplica", 1, nil, nil, openShiftFigures, "neither"},
		"an explicit profile":    {"SingleReplica", 1, both, []string{"--leader-elect-profile=kubernetes"}, kubernetesFigures, "configured"},
		"an explicit timing": {
			"SingleReplica", 1, both, []string{"--leader-elect-lease-duration=5m"}, "single-node 5m0s 4m0s 1m0s 1m0s 2m59.5s 5m0s", "SingleReplica",
		},
	} {
		t.Run(name, func(t *testing.T) {
			setTopology(t, tc.topology)
			addNodes(t, tc.nodes)
			s := harness.New(t, harness.DemoOperator, tc.args...)
			grant(t, s.Namespace, tc.rules...)
			expectTimings(t, s.Start("a"), tc.figures, tc.reason, tc.rules == nil)
		})
	}
}

func TestAnExplicitProfileAsksNothing(t *testing.T) {
	t.Parallel()
	for profile, figures := range map[string]string{"openshift": openShiftFigures, "single-node": singleNodeFigures} {
		t.Run(profile, func(t *testing.T) {
			s := parallel(t, "--leader-elect-profile="+profile)
			expectTimings(t, s.Start("a"), figures, "configured", false)
			s.Never("it asked discovery", proxy.Resource(""))
		})
	}
}

// The deadline would suit OpenShift, so only the cluster can show it to be wrong.
func TestATimingThatDoesNotFitTheDetectedProfile(t *testing.T) {
	s := parallel(t, "--leader-elect-renew-deadline=100s")
	a := s.Start("a")
	a.Exits(2)
	contains(t, a.Logs("Exiting").Fields["err"], "kubernetes profile", "does not serve", "must exceed the renew deadline")
	s.Never("it campaigned", proxy.Lease)
}

func TestTheProfileWaitsUntilDiscoveryAnswers(t *testing.T) {
	a := parallel(t).Add("a")
	a.Proxy.Inject(proxy.Stall().Once(), func(r proxy.Request) bool { return r.URI == "/apis" })
	a.Start().Logs("Election timings", "profile", "kubernetes")
	a.Awaits(ever, proxy.Faulted)
}
