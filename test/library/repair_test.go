package library

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/test/harness"
)

func holds(informer cache.SharedIndexInformer, key string) func(context.Context) error {
	return func(context.Context) error {
		if _, exists, _ := informer.GetStore().GetByKey(key); !exists {
			return fmt.Errorf("the cache lacks %s", key)
		}
		return nil
	}
}

func TestCacheThatLostAnEventIsRebuilt(t *testing.T) {
	s := ofSecrets(embed(t))
	s.create("a")
	op := s.operator()
	informer := s.typed(op.Config)
	op.Cache("subject", informers.Required(informer))
	op.Init("look", s.look(informer))
	s.start(op.Run)
	s.campaigns()

	s.proxy.Inject(proxy.DropEvent("lost"), proxy.Resource("secrets"), proxy.Before(time.Now()))
	s.create("lost")
	s.create("later")
	s.Eventually(holds(informer, s.Namespace+"/later"))
	if holds(informer, s.Namespace+"/lost")(t.Context()) == nil {
		t.Fatal("the event was not lost")
	}
	s.letIn()
	s.wantCurrent()
}

func TestSilentWatchIsReplacedInACatchUp(t *testing.T) {
	s := ofSecrets(embed(t))
	underOperator((*subject).typed)(s)
	s.campaigns()
	s.proxy.Inject(proxy.Lag(proxy.UntilLifted), proxy.Resource("secrets"), proxy.Before(time.Now()))
	s.create("a")
	s.letIn()
	s.wantCurrent()
}

func TestResourceThatHasGoneHoldsTheWriteLoopsUntilItIsBack(t *testing.T) {
	s := ofSecrets(embed(t))
	crd := harness.WidgetDefinition(s.Widgets().Group, "v1")
	s.Define(crd)
	op := s.operator()
	informer := s.typed(op.Config)
	op.Cache("subject", informers.Required(informer, s.widgetInformer(op)))
	op.Init("look", s.look(informer))
	s.start(op.Run)
	s.campaigns()

	s.Undefine(crd)
	s.create("a")
	s.letIn()
	s.Eventually(func(context.Context) error {
		return says(errors.New(fmt.Sprint(op.Status().CacheProblems)), "widgets."+s.Widgets().Group)
	})
	s.renews(16) // four seconds, which is longer than any grace for a refusal
	if len(s.first) > 0 {
		t.Fatal("leader init ran with a cache that was not proved")
	}
	s.Define(harness.WidgetDefinition(s.Widgets().Group, "v1"))
	s.wantCurrent()
}

func TestAGroupWhoseResourceGoesDuringATermStopsUntilItIsBack(t *testing.T) {
	s := ofWidgets(embed(t))
	op, stopped := s.operator(), make(chan struct{}, 2)
	s.Must(op.Group("widgets", nil, func(_ context.Context, g *lifecycle.Group) error {
		informer := s.dynamic(op.Config)
		g.Cache("subject", informers.Required(informer))
		g.Init("look", s.look(informer))
		g.Lead("loop", func(ctx context.Context) error { <-ctx.Done(); stopped <- struct{}{}; return nil })
		return nil
	}))
	s.create("old")
	s.start(op.Run)
	s.letIn()
	s.wantCurrent()

	s.Undefine(harness.WidgetDefinition(s.Widgets().Group, "v1"))
	receive(s.Scenario, stopped)
	s.renews(3) // the process goes on leading
	if len(s.first) > 0 {
		t.Fatal("the group ran again without its resource")
	}
	s.Define(harness.WidgetDefinition(s.Widgets().Group, "v1"))
	s.wantCurrent()
}

func TestWriteLoopsWaitForTrackedHandlers(t *testing.T) {
	s := ofSecrets(embed(t))
	s.create("a", "b", "c")
	op, unblock, handledAtInit := s.operator(), make(chan struct{}), make(chan int32, 1)
	informer := informers.TrackHandlers(s.typed(op.Config))
	var handled atomic.Int32
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: func(any) { <-unblock; handled.Add(1) }})
	s.Must(err)
	op.Cache("subject", informers.Required(informer))
	op.Init("count", func(context.Context) error { handledAtInit <- handled.Load(); return nil })
	s.start(op.Run)

	s.letIn()
	s.renews(3)
	close(unblock)
	if n := receive(s.Scenario, handledAtInit); n != 3 {
		t.Errorf("leader init began with %d of 3 objects handled", n)
	}
}
