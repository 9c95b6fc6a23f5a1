package stepdown

import (
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/events"
	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/lifecycle"
)

// EventRecorder returns a recorder for Kubernetes Events about objects whose types
// are in scheme. component is shown as their source. It works on every replica,
// and needs permission to create and patch events.
//
// At shutdown, the Events that are still queued are sent after the Lease has been
// released, for at most five seconds. Like any client-go recorder, it merges
// similar Events, and limits their rate for each object.
//
// Call EventRecorder before Run or Main. The recorder can be used in every term.
func (op *Operator) EventRecorder(scheme *runtime.Scheme, component string) (record.EventRecorder, error) {
	if scheme == nil {
		return nil, fmt.Errorf("%w: the event recorder has no scheme: pass one that has your objects' types, such as client-go's scheme.Scheme", lifecycle.ErrUsage)
	}
	sender, err := op.eventSender()
	if err != nil {
		return nil, err
	}
	return sender.Recorder(scheme, component), nil
}

func (op *Operator) startEventSender() (*events.Sender, error) {
	sender, err := events.New(op.UnguardedConfig, klog.Background(), nil)
	if err != nil {
		return nil, err
	}
	op.Serve(names.EventRecorder, sender.Run)
	return sender, nil
}
