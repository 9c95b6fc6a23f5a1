package lease

import (
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	recordutil "k8s.io/client-go/tools/record/util"

	"github.com/stepdown/stepdown/lease/internal/driver"
)

// postEvent records the same Event on the Lease as client-go's elector does.
func (t *term) postEvent(s driver.State, what string) {
	t.postEventWithReason(s, "LeaderElection", t.Identity()+" "+what)
}

// postHandoverEvent records the Runner's report of the handover. It has a reason of its
// own, because programs read the messages of LeaderElection Events.
func (t *term) postHandoverEvent(message string) {
	t.elector.driver.Update(func(s driver.State) { t.postEventWithReason(s, "LeaderHandover", message) })
}

func (t *term) postEventWithReason(s driver.State, reason, message string) {
	opts, identity := t.elector.opts, t.Identity()
	now, lease := metav1.NewTime(s.Now), s.Locks()[0].View()
	s.PostEvent(&corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Namespace: opts.Namespace, Name: recordutil.GenerateEventName(opts.Name, now.UnixNano())},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: coordinationv1.SchemeGroupVersion.String(), Kind: "Lease",
			Namespace: opts.Namespace, Name: opts.Name, UID: lease.UID, ResourceVersion: lease.Version,
		},
		Type: corev1.EventTypeNormal, Reason: reason, Message: message,
		Source: corev1.EventSource{Component: identity}, ReportingController: identity,
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	})
}
