package harness

import (
	"cmp"
	"context"
	"encoding/json"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
)

// The names of the containers in a Pod that a [Kubelet] runs.
const (
	MainContainer    = "operator"
	SidecarContainer = "sidecar"
)

// WatchHolderPod is the flag that makes a replica act on the kubelet's reports.
const WatchHolderPod = "--leader-elect-watch-holder-pod"

// A Kubelet stands in for a kubelet, for one Pod. Its methods change what it knows, and
// only Report tells the API server, so the caller decides how stale the Pod's status is.
// It is not safe for concurrent use.
type Kubelet struct {
	deployment *Deployment
	pod        *corev1.Pod
	statuses   []corev1.ContainerStatus
	running    *replica.Replica
}

// PodOptions configure a Pod. The zero value is ready for use.
type PodOptions struct {
	// Namespace is the deployment's if it is empty.
	Namespace string
	// Sidecar adds a second container, which is running and has no process.
	Sidecar bool
}

// AllowWatchingPods gives the replicas the least rights that the kubelet's reports need.
func (d *Deployment) AllowWatchingPods(ctx context.Context) error {
	return d.Grant(ctx, schema.GroupResource{Resource: "pods"}, "get", "watch")
}

// NewKubelet creates a Pod, whose main container has not started yet.
func (d *Deployment) NewKubelet(ctx context.Context, name string, opts PodOptions) (_ *Kubelet, err error) {
	k := &Kubelet{deployment: d, statuses: []corev1.ContainerStatus{{Name: MainContainer}}}
	if opts.Sidecar {
		k.statuses = append(k.statuses, corev1.ContainerStatus{Name: SidecarContainer})
		startContainer(&k.statuses[1])
	}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}}
	for _, status := range k.statuses {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: status.Name, Image: status.Name})
	}
	k.pod, err = d.ControlPlane.Client().CoreV1().Pods(cmp.Or(opts.Namespace, d.Namespace)).Create(ctx, pod, metav1.CreateOptions{})
	return k, err
}

// Start runs r in a new main container, with the environment of the downward API.
func (k *Kubelet) Start(r *replica.Replica) error {
	r.Spec.Pod = k.pod.Name
	r.Spec.Env = append(r.Spec.Env, "POD_NAMESPACE="+k.pod.Namespace, "POD_UID="+string(k.pod.UID))
	if err := r.Start(); err != nil {
		return err
	}
	k.running = r
	startContainer(&k.statuses[0])
	return nil
}

// ContainerID is that of the latest main container.
func (k *Kubelet) ContainerID() string { return k.statuses[0].ContainerID }

// Kill kills the main container's process, and waits until it has exited.
func (k *Kubelet) Kill() {
	k.running.Crash()
	endContainer(&k.statuses[0])
}

// RestartSidecar ends the sidecar, and starts it again.
func (k *Kubelet) RestartSidecar() {
	endContainer(&k.statuses[1])
	startContainer(&k.statuses[1])
}

// LoseTrack gives the main container the status that a kubelet invents when it cannot
// find one. The process goes on running.
func (k *Kubelet) LoseTrack() {
	k.statuses[0].State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Reason: "ContainerStatusUnknown", ExitCode: 137}}
}

// ForceDelete deletes the Pod without a grace period. The process goes on running.
func (k *Kubelet) ForceDelete(ctx context.Context) error {
	return k.deployment.ControlPlane.Client().CoreV1().Pods(k.pod.Namespace).Delete(ctx, k.pod.Name, *metav1.NewDeleteOptions(0))
}

// Report patches the Pod's status, and returns a time just before it did.
func (k *Kubelet) Report(ctx context.Context) (sent time.Time, _ error) {
	patch, err := json.Marshal(map[string]corev1.PodStatus{"status": {Phase: corev1.PodRunning, ContainerStatuses: k.statuses}})
	if err != nil {
		return sent, err
	}
	sent = time.Now()
	_, err = k.deployment.ControlPlane.Client().CoreV1().Pods(k.pod.Namespace).Patch(ctx, k.pod.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	return sent, err
}

// AwaitNamed waits until r has written a Lease that names the container with this ID.
func AwaitNamed(ctx context.Context, r *replica.Replica, containerID string) error {
	_, err := r.Await(ctx, time.Time{}, proxy.Claim, proxy.Succeeded, func(req proxy.Request) bool {
		return strings.Contains(req.Sent.Lease.Annotations[HolderAnnotation], containerID)
	})
	return err
}

// HolderAnnotation is where the holder of a Lease names its container.
const HolderAnnotation = "stepdown/holder"

// AwaitNextSecond waits until the clock's second has changed. A Pod's status has no finer
// times, so the exit of a container proves nothing in the second in which its process began.
func AwaitNextSecond() { time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second))) }

func startContainer(s *corev1.ContainerStatus) {
	if s.State.Terminated != nil {
		s.LastTerminationState, s.RestartCount = s.State, s.RestartCount+1
	}
	s.ContainerID = "containerd://" + string(uuid.NewUUID())
	s.State = corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.Now()}}
}

func endContainer(s *corev1.ContainerStatus) {
	s.State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{
		ContainerID: s.ContainerID, Reason: "Error", ExitCode: 137, StartedAt: s.State.Running.StartedAt, FinishedAt: metav1.Now(),
	}}
}
