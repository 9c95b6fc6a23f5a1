package ctrlruntime

import (
	"context"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/internal/events"
)

// recordAtStop records n Events through each API once it is asked to stop.
func (w *world) recordAtStop(n int) {
	old, current := w.GetEventRecorderFor("web"), w.GetEventRecorder("web") //nolint:staticcheck // still the one that most programs use
	w.must(w.Add(manager.RunnableFunc(func(ctx context.Context) error {
		<-ctx.Done()
		for i := range n {
			about := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: fmt.Sprint("object-", i)}}
			old.Event(about, corev1.EventTypeNormal, "Stopping", "Goodbye")
			current.Eventf(about, nil, corev1.EventTypeNormal, "Stopping", "Stop", "Goodbye")
		}
		return nil
	})))
}

func TestEventsAreFlushedDespiteARateLimit(t *testing.T) {
	limit := func(cfg *rest.Config, _ *stepdown.Options) { cfg.QPS, cfg.Burst = 1, 1 }
	inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
		w.recordAtStop(50)
		close(w.win)
		w.start()
		w.expect()
		if w.finish(); w.api.count(w.api.writes, "events") != 100 {
			t.Errorf("%d of 100 Events arrived", w.api.count(w.api.writes, "events"))
		}
	}, limit)
}

func TestTheFlushIsBoundedAndFollowsTheRelease(t *testing.T) {
	inWorld(t, releasing, func(t *testing.T, w *world) {
		w.recordAtStop(900)
		close(w.win)
		w.start()
		w.expect()
		began := time.Now()
		w.stop()
		w.expect("release")
		if w.must(<-w.result); time.Since(began).Truncate(100*time.Millisecond) != events.FlushTimeout {
			t.Errorf("stopping took %v, want %v", time.Since(began), events.FlushTimeout)
		}
	})
}
