package production

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	policyv1 "k8s.io/api/policy/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

const operatorName = "demo-operator"

// An installation is the manifests, applied in a namespace of their own.
type installation struct {
	t         *testing.T
	ctx       context.Context
	namespace string
	objects   manifests
	template  corev1.PodTemplateSpec
	rules     []rbacv1.PolicyRule
	account   *rest.Config
	recorder  proxy.Recorder
}

func install(t *testing.T) *installation {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	t.Cleanup(cancel)
	in := &installation{t: t, ctx: ctx, namespace: "installed-" + rand.String(5)}
	in.objects = apply(t, renderInto(t, in.namespace))
	in.template = find[appsv1.Deployment](t, in.objects, "Deployment", operatorName).Spec.Template
	in.rules = slices.Concat(
		find[rbacv1.Role](t, in.objects, "Role", operatorName).Rules,
		find[rbacv1.ClusterRole](t, in.objects, "ClusterRole", operatorName).Rules)
	for _, rule := range in.rules {
		if len(rule.ResourceNames) == 0 {
			awaitAccess(t, in.namespace, in.template.Spec.ServiceAccountName, rule)
		}
	}
	var err error
	in.account, err = harness.ControlPlane().ServiceAccount(ctx, in.namespace, in.template.Spec.ServiceAccountName)
	must(t, err)
	return in
}

// newPod creates a Pod from the Deployment's template. It has an injected sidecar, as
// it would in a service mesh.
func (in *installation) newPod(name string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: *in.template.Spec.DeepCopy()}
	pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "sidecar", Image: "sidecar", SecurityContext: pod.Spec.Containers[0].SecurityContext})
	pod, err := admin().CoreV1().Pods(in.namespace).Create(in.ctx, pod, metav1.CreateOptions{})
	must(in.t, err)
	return pod
}

// report sets the state of the operator's container, as the kubelet does.
func (in *installation) report(pod *corev1.Pod, containerID string, state corev1.ContainerState) {
	pod.ResourceVersion = ""
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: pod.Spec.Containers[0].Name, ContainerID: containerID, State: state}}
	must(in.t, errorOf(admin().CoreV1().Pods(in.namespace).UpdateStatus(in.ctx, pod, metav1.UpdateOptions{})))
}

// start runs the container's arguments and environment under the ServiceAccount's
// token. Only the addresses, and the place of the volume, are the test's.
func (in *installation) start(client string, pod *corev1.Pod, volume string) *replica.Replica {
	container := pod.Spec.Containers[0]
	downwardAPI := map[string]string{"metadata.name": pod.Name, "metadata.uid": string(pod.UID)}
	var env []string
	for _, variable := range container.Env {
		env = append(env, variable.Name+"="+downwardAPI[variable.ValueFrom.FieldRef.FieldPath])
	}
	args := append(slices.Clone(container.Args), "--metrics-bind-address=127.0.0.1:0", "--health-probe-bind-address=127.0.0.1:0")
	for i := range args {
		args[i] = strings.Replace(args[i], container.VolumeMounts[0].MountPath, volume, 1)
	}
	path, err := harness.DemoOperator.Build(in.ctx)
	must(in.t, err)
	r, err := replica.New(client, replica.Spec{Path: path, Pod: pod.Name, Namespace: in.namespace, Args: args, Env: env}, in.account, &in.recorder)
	must(in.t, err)
	in.t.Cleanup(func() {
		if in.t.Failed() {
			in.t.Logf("log of %s:\n%s", client, r.Output())
		}
		must(in.t, r.Close())
	})
	must(in.t, r.Start())
	return r
}

func (in *installation) await(matches ...proxy.Match) {
	in.t.Helper()
	must(in.t, errorOf(in.recorder.Wait(in.ctx, ever, append(matches, proxy.Succeeded)...)))
}

// It poses as a single node, where no lease runs out within the test.
func TestTheOperatorRunsAsDeployed(t *testing.T) {
	poseAsOpenShift(t)
	setTopology(t, "SingleReplica")
	in := install(t)
	ctx, target, volumeOfB := in.ctx, in.namespace+"-copies", t.TempDir()
	sources, theCopy := admin().CoreV1().ConfigMaps(in.namespace), proxy.Object(target, "settings")
	createNamespace(t, target)
	must(t, errorOf(sources.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
		Name: "settings", Labels: map[string]string{harness.SourceLabel: "true"}, Annotations: map[string]string{harness.TargetsAnnotation: target},
	}}, metav1.CreateOptions{})))
	edit := func(value string) {
		must(t, errorOf(sources.Patch(ctx, "settings", types.MergePatchType, []byte(`{"data":{"key":"`+value+`"}}`), metav1.PatchOptions{})))
	}

	const containerOfA = "containerd://a"
	podA, podB := in.newPod("a"), in.newPod("b")
	in.report(podA, containerOfA, corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.Now()}})
	a := in.start("a", podA, t.TempDir())
	must(t, errorOf(a.WaitLog(ctx, "Election timings", "profile", "single-node")))
	in.await(proxy.From("a"), theCopy, proxy.Verb("create"))
	b := in.start("b", podB, volumeOfB)
	must(t, errorOf(b.WaitLog(ctx, "Waiting for the lock")))

	bind(t, target, operatorName+"-metrics-reader")
	prometheus, container := scraper{token: tokenOf(t, target, "prometheus")}, in.template.Spec.Containers[0]
	for _, r := range []*replica.Replica{a, b} {
		for _, probe := range []*corev1.Probe{container.ReadinessProbe, container.LivenessProbe} {
			if code, body, err := r.Get(ctx, replica.Probes, probe.HTTPGet.Path); code != http.StatusOK {
				t.Errorf("%s: got %d %q, %v", probe.HTTPGet.Path, code, body, err)
			}
		}
		_, metrics := prometheus.get(t, r, "/metrics")
		for _, metric := range metricsInAlerts(t) {
			if name := strings.TrimSuffix(metric, "{"); name != "stepdown_cache_problems" { // A healthy replica has none.
				contains(t, metrics, "# TYPE "+name+" ")
			}
		}
	}

	// The standby takes over on the kubelet's report.
	must(t, harness.AwaitNamed(ctx, a, containerOfA))
	harness.AwaitNextSecond()
	must(t, a.Signal(syscall.SIGKILL), errorOf(a.Wait(ctx)))
	in.report(podA, containerOfA, corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ContainerID: containerOfA, FinishedAt: metav1.Now()}})
	edit("first")
	in.await(proxy.From("b"), theCopy, proxy.Verb("update"))

	// With no standby and no report, the restarted container has the state directory.
	must(t, b.Signal(syscall.SIGKILL), errorOf(b.Wait(ctx)))
	edit("second")
	b = in.start("b, restarted", podB, volumeOfB)
	in.await(proxy.From("b, restarted"), theCopy, proxy.Verb("update"))

	in.start("c", in.newPod("c"), t.TempDir())
	must(t, b.Signal(syscall.SIGTERM), errorOf(b.WaitLog(ctx, "Shutdown begins")))
	_ = b.Signal(syscall.SIGTERM) // as a kubelet may, unless the process has gone
	if code, err := b.Wait(ctx); code != 0 || err != nil {
		t.Errorf("it exited with %d, %v", code, err)
	}
	must(t, sources.Delete(ctx, "settings", metav1.DeleteOptions{}))
	in.await(proxy.From("c"), theCopy, proxy.Verb("delete"))

	for _, r := range in.recorder.Requests(func(r proxy.Request) bool { return r.Status == http.StatusForbidden }) {
		t.Errorf("the roles lack a right: %s", r)
	}
	for _, rule := range in.rules {
		for _, resource := range rule.Resources {
			for _, verb := range rule.Verbs {
				if len(in.recorder.Requests(proxy.Verb(verb), proxy.Resource(resource))) == 0 {
					t.Errorf("the right to %s %s was never used", verb, resource)
				}
			}
		}
	}
}

func TestTheOperatorMayRecordEventsInOtherNamespaces(t *testing.T) {
	in := install(t)
	events := kubernetes.NewForConfigOrDie(in.account).CoreV1().Events(metav1.NamespaceDefault)
	eventually(t, "it may create an Event", func(ctx context.Context) bool {
		return errorOf(events.Create(ctx, &corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: in.namespace}}, metav1.CreateOptions{})) == nil
	})
	must(t, errorOf(events.Patch(in.ctx, in.namespace, types.MergePatchType, []byte(`{"count":2}`), metav1.PatchOptions{})))
	awaitAccess(t, in.namespace, operatorName, allow("patch", "events.k8s.io", "events"))
}

func TestThePodIsRestricted(t *testing.T) {
	in := install(t)
	admit := func(spec corev1.PodSpec) error {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "pod"}, Spec: spec}
		return errorOf(admin().CoreV1().Pods(in.namespace).Create(in.ctx, pod, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}))
	}
	spec := in.template.Spec
	must(t, admit(spec))
	spec.SecurityContext = nil
	if err := admit(spec); !apierrors.IsForbidden(err) {
		t.Errorf("without its security context: got %v, want it forbidden", err)
	}
}

func TestTheFlowSchemaTakesOnlyLeaseTraffic(t *testing.T) {
	in := install(t)
	schema := find[flowcontrolv1.FlowSchema](t, in.objects, "FlowSchema", operatorName+"-leader-election")
	client, err := rest.HTTPClientFor(in.account)
	must(t, err)
	takes := func(path string) bool {
		resp, err := client.Get(in.account.Host + path)
		must(t, err)
		defer resp.Body.Close()
		return resp.Header.Get(flowcontrolv1.ResponseHeaderMatchedFlowSchemaUID) == string(schema.UID)
	}
	eventually(t, "the FlowSchema takes the Lease", func(context.Context) bool {
		return takes("/apis/coordination.k8s.io/v1/namespaces/" + in.namespace + "/leases/" + operatorName)
	})
	if takes("/api/v1/namespaces/" + in.namespace + "/configmaps") {
		t.Error("it takes the operator's work too")
	}
}

// These are the links that only a kubelet would follow.
func TestTheDeploymentAgreesWithItsArguments(t *testing.T) {
	objects := render(t, deployDir+"/base")
	deployment, service := find[appsv1.Deployment](t, objects, "Deployment", operatorName), find[corev1.Service](t, objects, "Service", operatorName)
	pod := deployment.Spec.Template.Spec
	container := pod.Containers[0]
	flags, addresses := map[string]string{}, map[string]string{}
	for _, arg := range container.Args {
		name, value, _ := strings.Cut(arg, "=")
		flags[name] = value
	}
	for _, port := range container.Ports {
		addresses[port.Name] = ":" + strconv.Itoa(int(port.ContainerPort))
	}
	timeout, err := time.ParseDuration(flags["--shutdown-timeout"])
	must(t, err)
	mount, volume, env := container.VolumeMounts[0], pod.Volumes[0], container.Env[0]

	for claim, holds := range map[string]bool{
		"there is a standby":                    *deployment.Spec.Replicas > 1,
		"the grace period outlasts the timeout": time.Duration(*pod.TerminationGracePeriodSeconds)*time.Second > timeout,
		"readiness asks the probe address":      addresses[container.ReadinessProbe.HTTPGet.Port.StrVal] == flags["--health-probe-bind-address"],
		"liveness asks the probe address":       addresses[container.LivenessProbe.HTTPGet.Port.StrVal] == flags["--health-probe-bind-address"],
		"the Service is of the metrics address": addresses[service.Spec.Ports[0].TargetPort.StrVal] == flags["--metrics-bind-address"],
		"the Service selects the Pods":          len(service.Spec.Selector) > 0 && labels.Equals(service.Spec.Selector, deployment.Spec.Template.Labels),
		"the state is on an emptyDir":           mount.MountPath == flags["--leader-elect-state-dir"] && mount.Name == volume.Name && volume.EmptyDir != nil,
		"POD_NAME is the Pod's name":            env.Name == "POD_NAME" && env.ValueFrom.FieldRef.FieldPath == "metadata.name",
		"the container is given its own name":   flags["--leader-elect-container-name"] == container.Name,
		"a repeated TERM is forgiven":           flags["--signal-debounce"] != "",
	} {
		if !holds {
			t.Errorf("it is not true that %s", claim)
		}
	}
}

// Only the scheduler and the disruption controller act on these fields. The test
// reads them back from the server, which drops those that it does not support.
func TestOneReplicaSurvivesADrain(t *testing.T) {
	in := install(t)
	budget := find[policyv1.PodDisruptionBudget](t, in.objects, "PodDisruptionBudget", operatorName).Spec
	spread := in.template.Spec.TopologySpreadConstraints[0]
	selectsThePods := func(s *metav1.LabelSelector) bool {
		return s != nil && labels.Equals(s.MatchLabels, in.template.Labels)
	}

	for claim, holds := range map[string]bool{
		"the budget selects the Pods":       selectsThePods(budget.Selector),
		"one replica is evicted at a time":  budget.MaxUnavailable.String() == "1",
		"a broken replica blocks no drain":  is(budget.UnhealthyPodEvictionPolicy, policyv1.AlwaysAllow),
		"the spreading selects the Pods":    selectsThePods(spread.LabelSelector),
		"the replicas must be on two nodes": spread.TopologyKey == corev1.LabelHostname && spread.MaxSkew == 1 && spread.WhenUnsatisfiable == corev1.DoNotSchedule,
		"one usable node is enough":         spread.MinDomains == nil && is(spread.NodeTaintsPolicy, corev1.NodeInclusionPolicyHonor),
		"each revision is spread by itself": slices.Contains(spread.MatchLabelKeys, appsv1.DefaultDeploymentUniqueLabelKey),
	} {
		if !holds {
			t.Errorf("it is not true that %s", claim)
		}
	}
}

// is reports whether an optional field has this value.
func is[T comparable](field *T, value T) bool { return field != nil && *field == value }
