package lifecycle_test

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lifecycle"
)

// handleOneEvent runs an informer with one object, until the test is over.
func (w *world) handleOneEvent(ctx context.Context, handle loop) {
	informer := toolscache.NewSharedInformer(toolscache.ToListWatcherWithWatchListSemantics(&toolscache.ListWatch{
		ListFunc:  func(metav1.ListOptions) (runtime.Object, error) { return &corev1.PodList{Items: []corev1.Pod{{}}}, nil },
		WatchFunc: func(metav1.ListOptions) (watch.Interface, error) { return watch.NewFake(), nil },
	}, plainLists{}), &corev1.Pod{}, 0)
	_, err := informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{AddFunc: func(any) { _ = handle(ctx) }})
	must(w.t, err)
	go informer.Run(w.over)
}

type plainLists struct{}

func (plainLists) IsWatchListSemanticsUnSupported() bool { return true }

func TestTheReleaseComesLastIfWorkMayBeLeft(t *testing.T) {
	const (
		prompt = "release, close, server cancelled, server down, returned"
		last   = "server cancelled, server down, release, close, returned"
	)
	for name, c := range map[string]struct {
		start func(context.Context, *world)
		want  string
		sign  string
	}{
		"nothing is left":                    {func(context.Context, *world) {}, prompt, ""},
		"a goroutine ends with its loop":     {func(ctx context.Context, _ *world) { go func() { <-ctx.Done(); time.Sleep(time.Millisecond) }() }, prompt, ""},
		"a work queue keeps its goroutines":  {func(_ context.Context, w *world) { w.t.Cleanup(workqueue.NewTypedDelayingQueue[int]().ShutDown) }, prompt, ""},
		"a goroutine outlives its loop":      {func(ctx context.Context, w *world) { go func() { _ = w.hang(ctx) }() }, last, "x has left a goroutine running"},
		"so does one in a WaitGroup":         {func(ctx context.Context, w *world) { new(sync.WaitGroup).Go(func() { _ = w.hang(ctx) }) }, last, "strays_test.go"},
		"so does one between two rounds":     {func(_ context.Context, w *world) { go wait.Until(func() {}, time.Hour, w.over) }, last, "wait."},
		"an event handler is idle":           {func(ctx context.Context, w *world) { w.handleOneEvent(ctx, func(context.Context) error { return nil }) }, prompt, ""},
		"an event handler is at work":        {func(ctx context.Context, w *world) { w.handleOneEvent(ctx, w.hang) }, last, "tools/cache"},
		"another package has seen some work": {func(ctx context.Context, _ *world) { scope.From(ctx).ReleaseLast("Elected was called") }, last, "Elected"},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
				w.Serve("server", w.server("server", 0, time.Second))
				w.Lead("x", func(ctx context.Context) error { c.start(ctx, w); return idle(ctx) })
				w.run()
				w.forget()
				w.Stop("asked")
				w.ends()
				order := regexp.MustCompile(`(?m)^\S+: `).ReplaceAllString(w.transcript(), "")
				wantList(t, []string{strings.ReplaceAll(order, "\n", ", ")}, c.want)
				wantContains(t, strings.Join(w.logged("The program may have work", "sign"), ""), c.sign)
			})
		})
	}
}

func TestALossStillEndsAProcessThatKeepsItsLeaseToTheEnd(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Serve("server", func(ctx context.Context, report func(error)) error { report(nil); return w.hang(ctx) })
		w.Lead("x", func(ctx context.Context) error { scope.From(ctx).ReleaseLast("a sign"); return idle(ctx) })
		w.run()
		w.stop()
		w.pass(time.Second)
		w.lose()
		wantContains(t, fmt.Sprint(w.wait()), "lease lost")
		w.expect(`
			0s: won, open, stop
			1s: lost
			6s: close, returned`)
	})
}
