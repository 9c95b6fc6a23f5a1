package lease

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/election"
)

const mainContainer = "main"

// A simPod is one Pod name as the API server knows it, together with the kubelet that
// reports on it. The world's mutex guards it.
type simPod struct {
	world *world
	name  string

	// history has each state that the server has stored. A nil Pod is a deletion.
	history []storedPod
	changed chan struct{}

	// known is what the kubelet knows. It reaches the server after the delay that lag
	// returns, or never if lag says that the report is lost.
	known *corev1.Pod
	lag   func() (delay time.Duration, lost bool)
	// Reports are numbered, because the server never goes back to an earlier one.
	sent, stored int
	ids          int
}

type storedPod struct {
	*corev1.Pod
	at time.Time
}

// pod returns the Pod of that name, which it creates if need be.
func (w *world) pod(name string) *simPod {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.pods[name] == nil {
		w.pods[name] = &simPod{world: w, name: name, changed: make(chan struct{}), lag: func() (time.Duration, bool) { return 0, false }}
		w.pods[name].create()
	}
	return w.pods[name]
}

func (k *simPod) newID(prefix string) string {
	k.ids++
	return fmt.Sprint(prefix, "-", k.name, k.ids)
}

func (k *simPod) create() {
	k.known = &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "pods", Name: k.name, UID: types.UID(k.newID("uid"))},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "sidecar"}, {Name: mainContainer}}},
		Status:     corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{Name: "sidecar"}, {Name: mainContainer}}},
	}
	k.stored = k.sent
	k.store(k.known.DeepCopy())
	k.run(&k.known.Status.ContainerStatuses[0])
}

func (k *simPod) store(pod *corev1.Pod) {
	k.history = append(k.history, storedPod{pod, time.Now()})
	close(k.changed)
	k.changed = make(chan struct{})
}

// report changes what the kubelet knows about a container, and sends that to the server.
func (k *simPod) report(container, what string, change func(*corev1.ContainerStatus)) {
	w := k.world
	w.mu.Lock()
	defer w.mu.Unlock()
	statuses := k.known.Status.ContainerStatuses
	change(&statuses[slices.IndexFunc(statuses, func(s corev1.ContainerStatus) bool { return s.Name == container })])
	k.sent++
	pod, number := k.known.DeepCopy(), k.sent
	if delay, lost := k.lag(); !lost {
		time.AfterFunc(delay, func() {
			w.locked(func() {
				if number > k.stored {
					w.say(func() string { return fmt.Sprintf("pod %s shows, %v late: %s", k.name, delay.Round(hop), what) })
					k.stored = number
					k.store(pod)
				}
			})
		})
	}
}

// statusTime is t as a Pod's status stores it.
func statusTime(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }

func (k *simPod) run(s *corev1.ContainerStatus) {
	if s.State.Terminated != nil {
		s.LastTerminationState, s.RestartCount = s.State, s.RestartCount+1
	}
	s.ContainerID = k.newID("container")
	s.State = corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: statusTime(time.Now())}}
}

func exited(s *corev1.ContainerStatus, reason string, at time.Time) {
	s.State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ContainerID: s.ContainerID, Reason: reason, FinishedAt: statusTime(at)}}
}

// start runs p in a new container, which takes part in the kubelet's proof.
func (k *simPod) start(p *process) *process {
	k.report(mainContainer, p.name+" is running", func(s *corev1.ContainerStatus) {
		k.run(s)
		p.opts.WatchHolderPod = true
		p.self = &election.Container{
			Pod:  election.Pod{Namespace: k.known.Namespace, Name: k.name, UID: k.known.UID},
			Name: mainContainer, AliveAt: time.Now().UnixMicro(),
		}
	})
	return p
}

// reportExit reports that the main container has exited, and is waiting to restart if
// backOff is set.
func (k *simPod) reportExit(backOff bool) {
	k.report(mainContainer, "the container has exited", func(s *corev1.ContainerStatus) {
		if exited(s, "Error", time.Now()); backOff {
			s.State, s.LastTerminationState = corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}}, s.State
		}
	})
}

// These are the statuses that a node gives a container which it has lost track of.
var inventions = []func(*corev1.ContainerStatus){
	func(s *corev1.ContainerStatus) { // the kubelet's
		s.State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Reason: "ContainerStatusUnknown", ExitCode: 137}}
	},
	func(s *corev1.ContainerStatus) { exited(s, "Unknown", time.Now()) }, // containerd's
	func(s *corev1.ContainerStatus) {
		s.State, s.RestartCount = corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{}}, s.RestartCount+1
	},
	inventedExit(255), // CRI-O's when it cannot query a container, and containerd's when a shim is gone
	inventedExit(128), // gVisor's when it cannot wait for a container
	inventedExit(-1),  // CRI-O's when it has no exit code
}

func inventedExit(code int32) func(*corev1.ContainerStatus) {
	return func(s *corev1.ContainerStatus) {
		exited(s, "Error", time.Now())
		s.State.Terminated.ExitCode = code
	}
}

func (k *simPod) invent(status func(*corev1.ContainerStatus)) {
	k.report(mainContainer, "an invented status", status)
}

func (k *simPod) restartSidecar() {
	k.report("sidecar", "the sidecar has restarted", func(s *corev1.ContainerStatus) {
		exited(s, "Error", time.Now())
		k.run(s)
	})
}

// replace deletes the Pod by force, which stops no process, and creates another of the
// same name.
func (k *simPod) replace() {
	k.world.locked(func() {
		failed := k.history[len(k.history)-1].DeepCopy()
		failed.DeletionTimestamp, failed.Status.Phase = new(metav1.Now()), corev1.PodFailed
		k.store(failed)
		k.store(nil)
		k.create()
	})
}

// simPods is one process's connection to the Pods. Its lock only names them for the dice.
type simPods struct{ simStore }

func (s simPods) Get(ctx context.Context, _, name string) (pod *corev1.Pod, _ error) {
	w, k := s.world, s.world.pod(name)
	var f fate
	w.locked(func() {
		w.requests[s.name+" get pod"]++
		switch f = w.fate(s.simStore, &election.Request{Verb: election.Read}); {
		case s.mayNotReadPods:
			f = fate{err: errForbidden}
		case s.broken():
			f = s.brokenFate
		}
		pod = k.history[len(k.history)-1].Pod
	})
	if f.err != nil {
		return nil, f.err
	}
	if f.dropped || f.unanswered {
		<-ctx.Done()
	}
	sleep.For(ctx, f.there+f.back)
	return pod, ctx.Err()
}

func (s simPods) Watch(ctx context.Context, _, name string, deliver func(*corev1.Pod)) error {
	w, k := s.world, s.world.pod(name)
	w.mu.Lock()
	f, next := w.watchFate(s.simStore), len(k.history)-1
	w.requests[s.name+" watch pod"]++
	w.mu.Unlock()
	return s.stream(ctx, f, func() (at time.Time, send func(), changed <-chan struct{}) {
		if next == len(k.history) {
			return at, nil, k.changed
		}
		stored := k.history[next]
		next++
		return stored.at, func() { deliver(stored.Pod) }, nil
	})
}
