// Package events sends Kubernetes Events through client-go's two broadcasters, and adds
// what they lack: a way to wait until the queued Events have been sent.
package events

import (
	"cmp"
	"context"
	"fmt"
	"runtime/pprof"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	eventsclient "k8s.io/client-go/kubernetes/typed/events/v1"
	"k8s.io/client-go/rest"
	toolsevents "k8s.io/client-go/tools/events"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// A Sender queues Events and sends them in the background. It starts no goroutine until
// it is asked for a recorder.
type Sender struct {
	logger  klog.Logger
	traffic *traffic

	coreSink record.EventSink
	v1Sink   toolsevents.EventSink

	// start sets the fields below. They stay nil if no recorder is ever asked for.
	start    sync.Once
	core     record.EventBroadcaster
	v1       toolsevents.EventBroadcaster
	shutDown func()
}

// New returns a Sender for the server of cfg. own is a broadcaster that the program
// has made for the core API, and shuts down itself, or nil.
func New(cfg *rest.Config, logger klog.Logger, own record.EventBroadcaster) (*Sender, error) {
	traffic, cfg := watchTraffic(cfg)
	core, coreErr := coreclient.NewForConfig(cfg)
	v1, v1Err := eventsclient.NewForConfig(cfg)
	if err := cmp.Or(coreErr, v1Err); err != nil {
		return nil, fmt.Errorf("making a client for Events: %w", err)
	}
	return &Sender{
		logger: logger, traffic: traffic, core: own,
		coreSink: &coreclient.EventSinkImpl{Interface: core.Events("")}, v1Sink: &toolsevents.EventSinkImpl{Interface: v1},
	}, nil
}

// Recorder returns a recorder for the core API, whose Events name component as their source.
func (s *Sender) Recorder(scheme *runtime.Scheme, component string) record.EventRecorder {
	if !s.ensureStarted() {
		return &record.FakeRecorder{} // which discards them
	}
	return s.core.NewRecorder(scheme, corev1.EventSource{Component: component})
}

// V1Recorder returns a recorder for the events.k8s.io API.
func (s *Sender) V1Recorder(scheme *runtime.Scheme, controller string) toolsevents.EventRecorder {
	if !s.ensureStarted() {
		return &toolsevents.FakeRecorder{}
	}
	return s.v1.NewRecorder(scheme, controller).WithLogger(s.logger)
}

// ensureStarted reports false if the Sender has stopped without ever having started.
func (s *Sender) ensureStarted() bool {
	s.start.Do(func() {
		// The caller may be a write loop. If the broadcasters inherited its pprof labels,
		// they would look like work that the loop has left behind.
		var starting sync.WaitGroup
		starting.Go(func() {
			pprof.SetGoroutineLabels(context.Background())
			s.startBroadcasters()
		})
		starting.Wait()
	})
	return s.shutDown != nil
}

func (s *Sender) startBroadcasters() {
	ctx, cancel := context.WithCancel(klog.NewContext(context.Background(), s.logger))
	if s.core == nil {
		s.core = record.NewBroadcaster(record.WithContext(ctx))
	}
	sending := s.core.StartRecordingToSink(s.coreSink)
	logging := s.core.StartEventWatcher(func(e *corev1.Event) {
		s.logger.V(1).Info(e.Message, "type", e.Type, "object", e.InvolvedObject, "reason", e.Reason)
	})

	// These two fail only on a broadcaster that has been shut down.
	s.v1 = toolsevents.NewBroadcaster(s.v1Sink)
	_ = s.v1.StartRecordingToSinkWithContext(ctx)
	_, _ = s.v1.StartLogging(s.logger.V(1))

	s.shutDown = func() {
		sending.Stop()
		logging.Stop()
		s.v1.Shutdown()
		cancel()
	}
}

// Run waits for ctx to end, flushes the queues, and stops the Sender. Pass it to
// [lifecycle.Runner.Serve], so that it stops after everything that records Events.
func (s *Sender) Run(ctx context.Context, report func(error)) error {
	report(nil)
	<-ctx.Done()

	s.start.Do(func() {}) // from here on, it is too late to start
	if s.shutDown == nil {
		return nil
	}
	defer s.shutDown()
	if !s.traffic.flush(lifecycle.Finishing(ctx)) {
		klog.FromContext(ctx).Info("Warning: dropping the Events that could not be sent in time", "timeout", FlushTimeout)
	}
	return nil
}
