package election

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestHolderNamesItsContainerOnlyIfThereIsNoDoubt(t *testing.T) {
	started := time.Unix(1_000_000, 0)
	running := func(name string) []corev1.ContainerStatus {
		state := corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(started)}}
		return []corev1.ContainerStatus{{Name: name, ContainerID: name + "-1", State: state}}
	}
	addContainer := func(p *corev1.Pod) { p.Spec.Containers = append(p.Spec.Containers, corev1.Container{Name: "proxy"}) }
	addSidecar := func(p *corev1.Pod) {
		p.Spec.InitContainers = []corev1.Container{{Name: "sidecar", RestartPolicy: new(corev1.ContainerRestartPolicyAlways)}}
		p.Status.InitContainerStatuses = running("sidecar")
	}

	for name, c := range map[string]struct {
		configured string
		change     func(*corev1.Pod)
		id, doubt  string
	}{
		"the only container":        {change: func(*corev1.Pod) {}, id: "main-1"},
		"after an init container":   {change: func(p *corev1.Pod) { p.Spec.InitContainers = []corev1.Container{{Name: "init"}} }, id: "main-1"},
		"one of two, by name":       {configured: "main", change: addContainer, id: "main-1"},
		"a sidecar, by name":        {configured: "sidecar", change: addSidecar, id: "sidecar-1"},
		"one of two":                {change: addContainer, doubt: "several containers"},
		"beside a sidecar":          {change: addSidecar, doubt: "several containers"},
		"beside a debug container":  {change: func(p *corev1.Pod) { p.Spec.EphemeralContainers = make([]corev1.EphemeralContainer, 1) }, doubt: "several containers"},
		"a misspelt name":           {configured: "mian", change: func(*corev1.Pod) {}, doubt: `named "mian"`},
		"no status yet":             {change: func(p *corev1.Pod) { p.Status = corev1.PodStatus{} }, doubt: `named "main"`},
		"the host's PID namespace":  {change: func(p *corev1.Pod) { p.Spec.HostPID = true }, doubt: "outlive"},
		"the Pod's PID namespace":   {change: func(p *corev1.Pod) { p.Spec.ShareProcessNamespace = new(true) }, doubt: "outlive"},
		"a later Pod with its name": {change: func(p *corev1.Pod) { p.UID = "later" }, doubt: "another UID"},
	} {
		t.Run(name, func(t *testing.T) {
			pod := &corev1.Pod{
				ObjectMeta: metav1.ObjectMeta{UID: "uid"},
				Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "main"}}},
				Status:     corev1.PodStatus{ContainerStatuses: running("main")},
			}
			c.change(pod)
			got, err := identify(Container{Pod: Pod{UID: "uid"}, Name: c.configured, AliveAt: started.UnixMicro()}, pod)
			if got.ID != c.id || (err != nil) != (c.doubt != "") || err != nil && !strings.Contains(err.Error(), c.doubt) {
				t.Errorf("got the ID %q and the doubt %v, want %q and %q", got.ID, err, c.id, c.doubt)
			}
		})
	}
}
