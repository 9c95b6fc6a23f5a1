package election

import (
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/stepdown/stepdown/lease/internal/clip"
)

// The kubelet's report as proof that the holder is dead.
//
// The holder names its container in the Lease. A standby watches that Pod, and once the
// status says that this container has exited, the claim lasts one more quiet period.
//
// The difficulty is that a process cannot read its own container's ID. It has to take the
// ID from its Pod's status, which after a restart can still show the previous container
// as running. So the ID alone is not trusted. The holder also publishes a moment at which
// it was alive, and three things together make the proof:
//
//  1. The report is about the holder's Pod, by UID, and about the container of the
//     holder's name. Containers of one name run one after the other.
//  2. The container finished after that moment, so it is not an earlier one than the
//     holder's. Both times come from the node's clock.
//  3. The holder saw that it had started by about that moment, so it is not a later one.
//     That matters only if the runtime has lost track of the holder, and has started
//     another container beside it.
//
// Nothing else in a Pod is proof. The kubelet also restarts a container that it has lost, so
// a higher restart count or a new ID is not. A forced deletion does not wait for the kubelet,
// the garbage collector sets the phase Failed without asking it, and a node that is not
// ready may only be cut off from the API server.
//
// The other checks are for when an assumption fails, as when the node's clock is set back
// during a restart. A living holder stops naming a container as soon as it sees it exit,
// and a standby drops its proof if the Lease contradicts it during the quiet period.

const (
	// statusPrecision is that of the times in a Pod's status, which are rounded down.
	statusPrecision = time.Second

	// maxStartLag is how much later than its process a container may seem to start.
	// The runtime notes the time only after it has started the process.
	maxStartLag = 5 * time.Second
)

// isInvented reports whether the node may have made a termination up, because it has lost
// track of the container. The kubelet then gives no times. containerd and CRI-O give the
// present time, often with the ordinary reason "Error", so only the exit code shows it.
// So does gVisor, which reports 128 when it cannot wait for a container. A process that
// really exits with one of these codes, as klog.Fatal does with 255, looks the same.
func isInvented(ended *corev1.ContainerStateTerminated) bool {
	return ended.FinishedAt.IsZero() || ended.Reason == "ContainerStatusUnknown" || ended.Reason == "Unknown" ||
		ended.ExitCode == 128 || ended.ExitCode == 255 || ended.ExitCode < 0
}

var (
	errPodGone        = errors.New("the Pod has been deleted, or is in another cluster")
	errPodReplaced    = errors.New("the Pod of that name has another UID: it has been replaced, or is a static Pod's mirror")
	errNoContainer    = errors.New("the holder does not name its container: it is not in a Pod, does not use this feature, or says why in its own log")
	errEarlierHolder  = errors.New("the Lease's annotation was left by an earlier holder")
	errFinishedBefore = errors.New("the container finished before the holder started, or within the same second")
	errRenewedAfter   = errors.New("the holder has renewed the Lease since the container finished")
)

// A Pod identifies one Pod. A later Pod can have the same name, but not the same UID.
type Pod struct {
	Namespace, Name string
	UID             types.UID
}

// check returns an error unless found, which is nil if there is no Pod of p's name, is p.
func (p Pod) check(found *corev1.Pod) error {
	switch {
	case found == nil:
		return errPodGone
	case found.UID != p.UID:
		return errPodReplaced
	default:
		return nil
	}
}

// A Container says where a process runs.
type Container struct {
	Pod Pod
	// Name is the container's name in the Pod's spec, and ID is the runtime's for one run.
	Name, ID string
	// AliveAt is a moment soon after the process started, as Unix time in microseconds.
	AliveAt int64
}

// OwnPodReported takes in the state of this process's own Pod, which is nil if the Pod
// is missing. self has no ID, and may have no name. From now on our claims name the
// container that the status shows, or else none, and the error says why.
func (c *Candidate) OwnPodReported(self Container, pod *corev1.Pod) (err error) {
	c.locks[0].container, err = identify(self, pod)
	return err
}

// identify completes self with the name and the ID of its container.
func identify(self Container, pod *corev1.Pod) (Container, error) {
	if err := self.Pod.check(pod); err != nil {
		return Container{}, err
	}
	if pod.Spec.HostPID || ptr.Deref(pod.Spec.ShareProcessNamespace, false) {
		return Container{}, errors.New("the Pod has hostPID or shareProcessNamespace, so a process can outlive its container")
	}
	if self.Name == "" {
		if canRunSeveral(pod.Spec) {
			return Container{}, errors.New("the Pod has several containers: set the container name in the election's options")
		}
		self.Name = pod.Spec.Containers[0].Name
	}

	switch status := statusOf(pod, self.Name); {
	case status.State.Running == nil || status.ContainerID == "":
		return Container{}, fmt.Errorf("the Pod's status does not show a running container named %q", self.Name)
	case status.State.Running.StartedAt.After(time.UnixMicro(self.AliveAt).Add(maxStartLag)):
		return Container{}, errors.New("the running container started after this process did")
	default:
		self.ID = status.ContainerID
		return self, nil
	}
}

// canRunSeveral reports whether there is any doubt about which container a process is in.
// A plain init container raises none, because it ends before the others start.
func canRunSeveral(spec corev1.PodSpec) bool {
	hasSidecar := slices.ContainsFunc(spec.InitContainers, func(c corev1.Container) bool { return c.RestartPolicy != nil })
	return len(spec.Containers) != 1 || hasSidecar || len(spec.EphemeralContainers) > 0
}

// statusOf returns the zero status if the Pod has none for that container.
func statusOf(pod *corev1.Pod, container string) corev1.ContainerStatus {
	for _, status := range slices.Concat(pod.Status.ContainerStatuses, pod.Status.InitContainerStatuses) {
		if status.Name == container {
			return status
		}
	}
	return corev1.ContainerStatus{}
}

// Rival returns the Lease's holder and its container, if that is a process whose exit
// would let us take over sooner. The error says why a rival has no known container.
func (c *Candidate) Rival() (Note, error) {
	v := &c.locks[0].view
	switch rival := (Note{Holder: v.Holder}); {
	case v.Holder == "" || v.Holder == c.ids.current || c.ids.hasEnded(v.Holder) || c.ids.dead.has(v.Holder):
		return Note{}, nil
	case v.BadNote != nil:
		return rival, v.BadNote
	case v.Note.Holder != v.Holder && v.Note != Note{}:
		return rival, errEarlierHolder
	case v.Note.Container == Container{}:
		return rival, errNoContainer
	default:
		rival.Container = v.Note.Container
		return rival, nil
	}
}

// An exit is the kubelet's report that a holder's container has exited.
type exit struct {
	holder    string
	container Container
	// finishedAt is on the node's clock, and reportedAt is on ours.
	finishedAt, reportedAt time.Time
}

// RivalPodReported takes in the state of the Pod that [Candidate.Rival] names, which is
// nil if the Pod is missing. It reports whether the rival is proved dead. If not, the
// error says what is in doubt, and is nil while the container simply runs.
func (c *Candidate) RivalPodReported(now time.Time, pod *corev1.Pod) (dead bool, doubt error) {
	rival, err := c.Rival()
	if err != nil || rival.Holder == "" {
		return false, err
	}
	if c.ids.exit.holder == rival.Holder {
		return true, nil // the proof stands, even if the Pod has since been deleted
	}
	finishedAt, err := finishOf(rival.Container, pod)
	if err != nil || finishedAt.IsZero() {
		return false, err
	}
	e := exit{holder: rival.Holder, container: rival.Container, finishedAt: finishedAt, reportedAt: now}
	if err := e.contradiction(c.locks[0].view.Record); err != nil {
		return false, err
	}
	c.ids.exit = e
	return true, nil
}

// finishOf returns when the container exited, or the zero time if it is running.
func finishOf(container Container, pod *corev1.Pod) (time.Time, error) {
	if err := container.Pod.check(pod); err != nil {
		return time.Time{}, err
	}
	status, aliveAt := statusOf(pod, container.Name), time.UnixMicro(container.AliveAt)
	running := status.State.Running
	if running != nil && status.ContainerID == container.ID {
		return time.Time{}, nil
	}
	for _, ended := range []*corev1.ContainerStateTerminated{status.State.Terminated, status.LastTerminationState.Terminated} {
		switch {
		case ended == nil || ended.ContainerID != container.ID:
		case isInvented(ended):
			return time.Time{}, fmt.Errorf("the reason %q and exit code %d may mean that the node has lost track of the container", clip.Name(ended.Reason), ended.ExitCode)
		case !ended.FinishedAt.After(aliveAt):
			return time.Time{}, errFinishedBefore
		case running != nil && !running.StartedAt.After(aliveAt):
			return time.Time{}, errors.New("the holder may be in the container that is running now")
		default:
			return ended.FinishedAt.Time, nil
		}
	}
	return time.Time{}, errors.New("the Pod's status shows the container neither as running nor as seen to exit")
}

// contradiction returns an error if lease shows that the holder has outlived the container.
func (e exit) contradiction(lease Record) error {
	switch {
	case lease.Holder != e.holder:
		return nil // the proof is still needed for the legacy lock
	case lease.Note.Holder != e.holder || lease.Note.Container != e.container:
		return errNoContainer
	case !time.UnixMicro(lease.Renewed).Before(e.finishedAt.Add(statusPrecision)):
		return errRenewedAfter
	default:
		return nil
	}
}

// ownNote is what a claim of ours would now say about us.
func (l *Lock) ownNote() Note {
	if l.container == (Container{}) {
		return Note{}
	}
	return Note{Holder: l.ids.current, Container: l.container}
}
