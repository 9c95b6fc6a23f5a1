package catchup

import (
	"context"
	"net/http"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apifields "k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"
)

// informerOf gets ConfigMaps from the path of another resource.
func (s *apiServer) informerOf(resource string) cache.SharedIndexInformer {
	return cache.NewSharedIndexInformer(cache.NewListWatchFromClient(s.client.CoreV1().RESTClient(), resource, "shop", apifields.Everything()), &corev1.ConfigMap{}, 0, nil)
}

func TestSetConfinesTroubleToItsResource(t *testing.T) {
	for name, tc := range map[string]struct {
		trouble   roundTripper
		within    time.Duration
		readError string
	}{
		"gone":       {answering(http.StatusNotFound), recheckInterval, "404"},
		"forbidden":  {withStatus(403, "no role"), recheckInterval, "no role"},
		"conversion": {withStatus(500, "conversion webhook failed"), recheckInterval, "repair its conversion webhook"},
		"hanging":    {hanging, confineAfter + recheckInterval, "did not answer"},
	} {
		t.Run(name, func(t *testing.T) {
			inProcess(t, func(t *testing.T, p *process) {
				var set Set
				s := newAPIServer("a")
				healthy, troubled := p.run(set.Follow(s.informer())), p.run(set.Follow(s.informerOf("widgets")))
				s.interceptWith(only("widgets", tc.trouble))
				s.silenceOpenWatches()
				s.put("b")

				p.within(time.Second+tc.within, set.CatchUp)
				p.within(0, healthy.AwaitCurrent)
				s.wantCurrent(t, healthy)
				if troubled.Current() {
					t.Error("a store that is behind may be read")
				}
				wantText(t, troubled.AwaitCurrent(p.ctx), "widgets", tc.readError)

				s.interceptWith(nil)
				time.Sleep(2 * answerTimeout)
				p.within(0, troubled.AwaitCurrent)
				s.wantCurrent(t, troubled)
			})
		})
	}
}

func TestSetWaitsIfNothingHasCaughtUp(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		var set Set
		s := newAPIServer("a")
		informer := p.run(set.Follow(s.informer()))
		s.lag()
		s.put("a")
		ctx, cancel := context.WithTimeout(p.ctx, time.Minute)
		defer cancel()
		wantText(t, set.CatchUp(ctx), "behind on 1 of 1")

		read := make(chan error, 1)
		go func() { read <- informer.AwaitCurrent(p.ctx) }()
		wantWaiting(t, read, 10*time.Second)
		s.deliver()
		wantDone(t, read)
		s.wantCurrent(t, informer)
	})
}

func TestSetSyncsWithoutAResourceThatCannot(t *testing.T) {
	for name, trouble := range map[string]roundTripper{
		"missing": answering(http.StatusNotFound), "error event": failingInTheStream, "hanging": hanging,
	} {
		t.Run(name, func(t *testing.T) {
			inProcess(t, func(_ *testing.T, p *process) {
				var set Set
				s := newAPIServer("a")
				s.interceptWith(only("widgets", trouble))
				p.run(set.Follow(s.informer()))
				p.run(set.Follow(s.informerOf("widgets")))
				p.within(silentListLimit, func(ctx context.Context) error { return set.AwaitSync(ctx, func(error) {}) })
				p.within(confineAfter+recheckInterval, set.CatchUp)
			})
		})
	}
}

func TestResourceWithManyInformersDoesNotHoldUpAnother(t *testing.T) {
	const listTime = 100 * time.Millisecond
	inProcess(t, func(t *testing.T, p *process) {
		var set Set
		s := newAPIServer("a")
		var many []*Informer
		for _, namespace := range numbered(25 * maxConcurrent) {
			many = append(many, p.start(set.Follow(s.informerIn(namespace))))
		}
		one := p.run(set.Follow(s.informerOf("widgets")))
		s.interceptWith(func(*http.Request) (*http.Response, error) {
			time.Sleep(listTime)
			return nil, nil
		})

		// The other resource asks when all of these are already in line.
		win := p.startCatchUp(many...)
		synctest.Wait()
		p.catchUpWithin(2*listTime, one)
		time.Sleep(time.Second)
		wantDone(t, win)

		p.within(confineAfter+recheckInterval, set.CatchUp)
		if !one.Current() || !slices.ContainsFunc(many, func(i *Informer) bool { return !i.Current() }) {
			t.Error("want reads to wait for some informers of the large resource, and not for the other")
		}
		if n := p.logged("going on without"); n != 1 {
			t.Errorf("it logged %d warnings for one resource, want 1", n)
		}
		for _, informer := range many {
			p.within(25*listTime, informer.AwaitCurrent)
		}
	})
}
