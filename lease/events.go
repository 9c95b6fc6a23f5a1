package lease

import (
	"context"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	recordutil "k8s.io/client-go/tools/record/util"

	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	// eventDelay keeps an Event out of the way of the handover that it reports.
	eventDelay = 100 * time.Millisecond
	// eventFlush is the most that Events add to an exit.
	eventFlush = 2 * time.Second
)

// recordEvent posts the Event that client-go's elector would. It is a courtesy,
// so it is tried once, and its failure is no error.
func (e *Elector) recordEvent(identity, what string) {
	if e.closed {
		return
	}
	now, lease, link := metav1.Now(), e.locks[0].view.record, e.link
	event := &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Namespace: e.opts.Namespace, Name: recordutil.GenerateEventName(e.opts.Name, now.UnixNano())},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: coordinationv1.SchemeGroupVersion.String(), Kind: "Lease",
			Namespace: e.opts.Namespace, Name: e.opts.Name, UID: lease.uid, ResourceVersion: lease.version,
		},
		Type: corev1.EventTypeNormal, Reason: "LeaderElection", Message: identity + " " + what,
		Source: corev1.EventSource{Component: identity}, ReportingController: identity,
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}
	e.events.Go(func() {
		ctx, cancel := context.WithTimeout(e.life, max(eventFlush, e.timings.attemptTimeout()))
		defer cancel()
		sleep.For(ctx, eventDelay)
		conn, err := link.connection()
		if err == nil {
			err = conn.postEvent(ctx, event)
		}
		if err != nil {
			e.logger.Info("Warning: an Event was not recorded", "event", event.Message, "err", clipError(err))
		}
	})
}
