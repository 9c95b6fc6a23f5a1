package ctrlruntime

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	ctrlcontroller "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// On controller-runtime v0.24 this test hangs without unblockQueue.
func TestAControllerStopsWhileItsQueueIsHandingOutAnItem(t *testing.T) {
	inWorld(t, releasing, func(_ *testing.T, w *world) {
		handingOut, finishWork := make(chan struct{}), make(chan struct{})
		queue := priorityqueue.New("paused", func(o *priorityqueue.Opts[reconcile.Request]) {
			o.MetricProvider = pausingMetrics{resume: handingOut}
		})
		_, err := ctrlcontroller.New("paused", w, ctrlcontroller.Options{
			SkipNameValidation:      new(true),
			MaxConcurrentReconciles: 2,
			NewQueue: func(string, workqueue.TypedRateLimiter[reconcile.Request]) workqueue.TypedRateLimitingInterface[reconcile.Request] {
				return queue
			},
			Reconciler: reconcile.Func(func(_ context.Context, req reconcile.Request) (reconcile.Result, error) {
				w.note("reconciling " + req.Name)
				<-finishWork
				return reconcile.Result{}, nil
			}),
		})
		w.must(err)
		w.start()
		close(w.win)
		w.expect()

		queue.Add(reconcile.Request{NamespacedName: types.NamespacedName{Name: "first"}})
		synctest.Wait()
		handingOut <- struct{}{}
		w.expectNow("reconciling first")

		// The queue picks the idle worker for the second item, and that worker then leaves,
		// because the grace of the first has ended.
		w.stop()
		time.Sleep(reconcileGrace - time.Nanosecond)
		queue.Add(reconcile.Request{NamespacedName: types.NamespacedName{Name: "second"}})
		time.Sleep(time.Nanosecond)
		synctest.Wait()
		handingOut <- struct{}{}
		time.Sleep(time.Second)

		close(finishWork)
		w.finish()
		w.expect("release")
	})
}

// pausingMetrics holds a queue up between choosing an item and sending it to a worker,
// which is when it lowers its depth.
type pausingMetrics struct{ resume <-chan struct{} }

func (m pausingMetrics) Inc() {}
func (m pausingMetrics) Dec() { <-m.resume }

func (m pausingMetrics) NewDepthMetric(string) workqueue.GaugeMetric     { return m }
func (m pausingMetrics) NewAddsMetric(string) workqueue.CounterMetric    { return m }
func (m pausingMetrics) NewRetriesMetric(string) workqueue.CounterMetric { return m }

func (pausingMetrics) NewLatencyMetric(string) workqueue.HistogramMetric {
	return prometheus.NewHistogram(prometheus.HistogramOpts{Name: "unused"})
}

func (m pausingMetrics) NewWorkDurationMetric(name string) workqueue.HistogramMetric {
	return m.NewLatencyMetric(name)
}

func (pausingMetrics) NewUnfinishedWorkSecondsMetric(string) workqueue.SettableGaugeMetric {
	return prometheus.NewGauge(prometheus.GaugeOpts{Name: "unused"})
}

func (m pausingMetrics) NewLongestRunningProcessorSecondsMetric(name string) workqueue.SettableGaugeMetric {
	return m.NewUnfinishedWorkSecondsMetric(name)
}
