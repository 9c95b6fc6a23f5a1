// Package events sends Kubernetes Events through client-go's broadcaster, and adds
// what that lacks: a way to wait until the queued Events have been sent.
package events

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

const (
	// FlushTimeout is how long a shutdown waits for the queued Events.
	FlushTimeout = 5 * time.Second

	// requestTimeout keeps one request that hangs from blocking the queue for good.
	requestTimeout = 10 * time.Second

	// markerKind identifies the Event that marks the end of the queue. The
	// broadcaster sends Events one at a time and in order, so when the marker
	// reaches the sink, every earlier Event has been sent.
	markerKind = "stepdown/flush"
)

// A Sender queues Events and sends them in the background.
type Sender struct {
	broadcaster record.EventBroadcaster
	flushed     chan struct{}
	abort       context.CancelFunc
}

// Start returns a Sender that is already sending. Call Run to stop it.
func Start(client coreclient.EventsGetter) *Sender {
	ctx, abort := context.WithCancel(context.Background())
	s := &Sender{broadcaster: record.NewBroadcaster(), flushed: make(chan struct{}), abort: abort}
	s.broadcaster.StartRecordingToSink(sink{ctx, client, s.flushed})
	return s
}

// Recorder returns a recorder whose Events name component as their source.
func (s *Sender) Recorder(scheme *runtime.Scheme, component string) record.EventRecorder {
	return s.broadcaster.NewRecorder(scheme, corev1.EventSource{Component: component})
}

// Run waits for ctx to end, flushes the queue, and stops the Sender. Pass it to
// [lifecycle.Runner.Serve], so that it stops after everything that records Events.
func (s *Sender) Run(ctx context.Context, report func(error)) error {
	defer s.broadcaster.Shutdown()
	defer s.abort()
	report(nil)
	<-ctx.Done()

	limit, cancel := context.WithTimeout(lifecycle.Finishing(ctx), FlushTimeout)
	defer cancel()
	s.Recorder(nil, "").Event(&corev1.ObjectReference{Kind: markerKind}, corev1.EventTypeNormal, "", "")
	select {
	case <-s.flushed:
	case <-limit.Done():
		klog.FromContext(ctx).Info("Warning: dropping the Events that could not be sent in time", "timeout", FlushTimeout)
	}
	return nil
}

// sink is a [record.EventSink] whose requests can be cancelled.
type sink struct {
	ctx     context.Context
	client  coreclient.EventsGetter
	flushed chan<- struct{}
}

func (s sink) Create(event *corev1.Event) (*corev1.Event, error) {
	if event.InvolvedObject.Kind == markerKind {
		close(s.flushed)
		return event, nil
	}
	ctx, cancel := context.WithTimeout(s.ctx, requestTimeout)
	defer cancel()
	return s.client.Events(event.Namespace).Create(ctx, event, metav1.CreateOptions{})
}

func (s sink) Update(event *corev1.Event) (*corev1.Event, error) {
	ctx, cancel := context.WithTimeout(s.ctx, requestTimeout)
	defer cancel()
	return s.client.Events(event.Namespace).Update(ctx, event, metav1.UpdateOptions{})
}

func (s sink) Patch(event *corev1.Event, patch []byte) (*corev1.Event, error) {
	ctx, cancel := context.WithTimeout(s.ctx, requestTimeout)
	defer cancel()
	return s.client.Events(event.Namespace).Patch(ctx, event.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{})
}
