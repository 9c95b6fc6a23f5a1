package ctrlruntime

import (
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/record"

	"github.com/stepdown/stepdown/internal/events"
)

// recorders gives the manager its event recorders. They take the place of the stock
// ones, which drop what is still queued when the manager stops.
//
// R is the result of GetEventRecorder, which is a different interface in each release of
// controller-runtime. client-go's recorder implements all of them.
type recorders[R any] struct {
	sender *events.Sender
	scheme *runtime.Scheme
}

// newRecorders takes the stock manager's method only to learn its result type.
func newRecorders[R any](_ func(string) R, sender *events.Sender, scheme *runtime.Scheme) recorders[R] {
	return recorders[R]{sender, scheme}
}

func (r recorders[R]) GetEventRecorderFor(name string) record.EventRecorder {
	return r.sender.Recorder(r.scheme, name)
}

func (r recorders[R]) GetEventRecorder(name string) R { return r.sender.V1Recorder(r.scheme, name).(R) }
