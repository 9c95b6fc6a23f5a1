package catchup

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/stepdown/stepdown/internal/retry"
)

func (s *apiServer) wantRequests(t *testing.T, want ...string) {
	t.Helper()
	if got := queries(s.takeRequests()); !slices.Equal(got, want) {
		t.Errorf("it sent %q, want %q", got, want)
	}
}

func TestInformerIsProvedOnceInATerm(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		informer := p.run(s.informer())
		s.takeRequests()
		p.within(0, informer.Await)
		s.wantRequests(t) // a standby proves nothing

		for range 2 {
			p.win()
			var users sync.WaitGroup
			for range 50 {
				for _, use := range []func(context.Context) error{informer.Await, informer.BeforeRead} {
					users.Go(func() {
						if err := use(p.ctx); err != nil {
							t.Error(err)
						}
					})
				}
			}
			users.Wait()
			s.put("a")
			p.catchUpWithin(0, informer)
			s.wantRequests(t, "limit=500")
			synctest.Wait()
		}
	})
}

func TestReadsWaitFromTheWinUntilTheProof(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		informer := p.run(s.informer())
		s.lag()
		s.put("a")
		p.win()
		read := make(chan error, 1)
		go func() { read <- informer.BeforeRead(p.ctx) }()
		wantWaiting(t, read, 10*time.Second)
		s.deliver()
		wantDone(t, read)
		s.wantCurrent(t, informer)
	})
}

func TestFirstListIsProofOnlyIfItWasSentAfterTheWin(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		// This answer is made before the win, and arrives after it.
		s.interceptWith(when(func(req *http.Request) bool { return !isOurs(req) }, func(req *http.Request) (*http.Response, error) {
			if req.URL.Query().Has("watch") {
				return withStatus(http.StatusBadRequest, "no streaming lists")(req)
			}
			defer time.Sleep(time.Second)
			return s.list(req), nil
		}))
		early := p.start(s.informer())
		synctest.Wait()
		s.interceptWith(nil)
		s.lag()
		s.put("a")
		p.win()
		result := p.startCatchUp(early)
		wantWaiting(t, result, 2*time.Second)
		s.deliver()
		wantDone(t, result)

		s.takeRequests()
		s.interceptWith(when(isStreamingList, withStatus(http.StatusBadRequest, "no streaming lists")))
		p.catchUpWithin(0, p.start(s.informer()))
		if lists := slices.DeleteFunc(queries(s.takeRequests()), func(q string) bool { return strings.Contains(q, "watch") }); !slices.Equal(lists, []string{"limit=500"}) {
			t.Errorf("an informer that began in the term sent %q, want one consistent list", lists)
		}
	})
}

func TestTroubleIsConfinedToItsResource(t *testing.T) {
	for name, tc := range map[string]struct {
		trouble   roundTripper
		failsIn   time.Duration
		readError string
	}{
		"gone":       {withStatus(404, "no such resource"), refusalGrace, "no such resource"},
		"forbidden":  {withStatus(403, "no role"), refusalGrace, "no role"},
		"conversion": {withStatus(500, "conversion webhook failed"), refusalGrace, "repair its conversion webhook"},
		"hanging":    {hanging, maxReadWait, "did not answer"},
	} {
		t.Run(name, func(t *testing.T) {
			inProcess(t, func(t *testing.T, p *process) {
				s := newAPIServer("a")
				healthy, troubled := p.run(s.informer()), p.run(s.informerOf("widgets"))
				s.interceptWith(only("widgets", tc.trouble))
				s.silenceOpenWatches()
				s.put("b")

				p.win()
				won := time.Now()
				if troubled.Current() {
					t.Error("a store that is behind may be read")
				}
				p.within(time.Second, healthy.BeforeRead)
				s.wantCurrent(t, healthy)
				err := troubled.BeforeRead(p.ctx)
				wantText(t, err, "widgets", tc.readError)
				if apierrors.IsNotFound(err) || time.Since(won) > tc.failsIn+diagnosisInterval {
					t.Errorf("the read failed after %v with %v, which must not look like a missing object", time.Since(won), err)
				}

				s.interceptWith(nil)
				time.Sleep(3 * time.Minute)
				p.within(0, troubled.BeforeRead)
				s.wantCurrent(t, troubled)
			})
		})
	}
}

func TestRefusalDuringATermVoidsTheProof(t *testing.T) {
	for _, code := range []int32{http.StatusForbidden, http.StatusNotFound} {
		inProcess(t, func(t *testing.T, p *process) {
			s := newAPIServer("a")
			p.win()
			informer := p.run(s.informer())
			p.within(0, informer.BeforeRead)

			s.interceptWith(withStatus(code, "the server's reason"))
			s.cutConnection()
			s.put("unseen")
			time.Sleep(2 * rebuildTime)
			wantText(t, informer.BeforeRead(p.ctx), "the server's reason")
			s.interceptWith(nil)
			p.within(retry.LongestPause+rebuildTime, informer.Await)
			s.wantCurrent(t, informer)
		})
	}
}

func TestOnlyALastingRefusalEndsATerm(t *testing.T) {
	forbidden := withStatus(http.StatusForbidden, "the server's reason")
	for name, c := range map[string]struct {
		intercept roundTripper
		lasts     time.Duration
		fails     bool
	}{
		"for good":      {forbidden, 10 * time.Minute, true},
		"for a moment":  {forbidden, 5 * time.Second, false},
		"only watches":  {only("watch=true", forbidden), 10 * time.Minute, false},
		"a long outage": {withStatus(http.StatusServiceUnavailable, "down"), 10 * time.Minute, false},
	} {
		t.Run(name, func(t *testing.T) {
			inProcess(t, func(t *testing.T, p *process) {
				s := newAPIServer("a")
				p.win()
				informer := p.run(s.informer())
				p.within(0, informer.BeforeRead)

				s.interceptWith(c.intercept)
				s.cutConnection()
				defer time.AfterFunc(c.lasts, func() { s.interceptWith(nil) }).Stop()
				ctx, cancel := context.WithTimeout(p.ctx, c.lasts+time.Minute)
				defer cancel()
				began := time.Now()
				err := Hold(ctx, func() []*Informer { return []*Informer{informer} })
				if c.fails != (err != nil) || c.fails && time.Since(began) > 2*maxRefusal {
					t.Errorf("got %v after %v", err, time.Since(began))
				}
			})
		})
	}
}

func TestWaitsEndWhenTheInformerStops(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		s.interceptWith(answering(http.StatusNotFound))
		informer := Wrap(s.informer())
		ctx, cancel := context.WithTimeout(p.ctx, time.Minute)
		defer cancel()
		go informer.RunWithContext(ctx)
		if err := informer.Await(p.ctx); !errors.Is(err, errStopped) || informer.Current() {
			t.Errorf("got %v, want %v", err, errStopped)
		}
	})
}

func TestKindThatCannotBeWatchedIsListedAtTheWin(t *testing.T) {
	// By the later of these, a reflector that was left to itself would sleep for half a minute or more.
	for _, standingBy := range []time.Duration{0, 30 * time.Second, 10*time.Minute + 20*time.Second} {
		inProcess(t, func(t *testing.T, p *process) {
			s := newAPIServer("a")
			s.interceptWith(only("watch=true", withStatus(http.StatusForbidden, "cannot watch")))
			informer := p.start(s.informer())
			time.Sleep(standingBy + time.Millisecond)
			if sent, most := len(s.takeRequests()), 5+2*int(standingBy/time.Minute); sent > most {
				t.Errorf("a standby sent %d requests in %v, want at most %d", sent, standingBy, most)
			}

			s.put("b")
			p.win()
			p.catchUpWithin(4*rebuildTime, informer)
			s.wantCurrent(t, informer)
			if n := p.logged("informer's request failed"); n > 2 {
				t.Errorf("it logged the refusal %d times", n)
			}

			// A leader goes on listing, as it would without the tap.
			s.put("c")
			time.Sleep(time.Minute)
			s.wantCurrent(t, informer)
		})
	}
}

func TestLargeStoreIsComparedInFullWhateverItsVersion(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer(sizes["large"]...)
		informer := p.run(s.informer())
		s.takeRequests()
		s.change(func() { s.cacheVersion = s.version })
		p.catchUpWithin(0, informer)
		s.wantRequests(t, "limit=500", "limit=500&resourceVersion=0")

		s.change(func() { s.cacheVersion = 0 })
		s.lose(changes["a create"])
		s.put("1")
		synctest.Wait()
		p.catchUpWithin(rebuildTime, informer)
		s.wantCurrent(t, informer)
	})
}

func TestListFromAWatchCacheThatLagsIsNoProof(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s, watchCache := newAPIServer(sizes["large"]...), newAPIServer(sizes["large"]...)
		informer := p.run(s.informer())
		watchCache.cacheVersion = watchCache.version
		s.interceptWith(only("resourceVersion=0", watchCache.RoundTrip))
		s.lag()
		s.put("new")
		result := p.startCatchUp(informer)
		wantWaiting(t, result, time.Second)
		s.deliver()
		wantDone(t, result)
		s.wantCurrent(t, informer)
	})
}

func TestReadFromBeforeACheckDoesNotVouchForItsList(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s, watchCache := newAPIServer("a"), newAPIServer("a")
		first, second := p.run(s.informer()), p.run(s.informerIn("yard"))
		p.catchUpWithin(0, first)
		time.Sleep(time.Millisecond)

		s.interceptWith(only("resourceVersion=0", watchCache.RoundTrip))
		s.lag()
		s.put("new")
		result := p.startCatchUp(second)
		wantWaiting(t, result, time.Second)
		s.deliver()
		wantDone(t, result)
		s.wantCurrent(t, second)
	})
}

func TestRebuildCountsOnlyOnceAComparisonAgrees(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a", "b")
		informer := p.run(s.informer())
		s.lose(changes["a create"])
		s.bookmark()
		// Something on the way cuts the reflector's list short, and hides that it has.
		s.interceptWith(when(isRelist, func(*http.Request) (*http.Response, error) {
			short := newAPIServer("a")
			s.change(func() { short.version = s.version })
			return short.list(&http.Request{URL: s.client.CoreV1().RESTClient().Get().URL()}), nil
		}))
		result := p.startCatchUp(informer)
		wantWaiting(t, result, 2*time.Second)
		s.interceptWith(nil)
		time.Sleep(time.Minute)
		wantDone(t, result)
		s.wantCurrent(t, informer)
	})
}

func TestRebuildEndsAlthoughEveryWatchLagsBehindSteadyChange(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		informer := p.run(s.informer())
		s.interceptWith(func(req *http.Request) (*http.Response, error) {
			if req.URL.Query().Has("watch") {
				return hanging(req)
			}
			s.put("a")
			return nil, nil
		})
		s.silenceOpenWatches()
		p.catchUpWithin(restartAfter+rebuildAfter+2*rebuildTime, informer)
		if n := p.logged("Rebuilding"); n != 1 {
			t.Errorf("it rebuilt the store %d times, want once", n)
		}
	})
}

func TestManyHealthyKindsLogNothing(t *testing.T) {
	const listTime = 100 * time.Millisecond
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		var informers []*Informer
		for _, name := range numbered(200) {
			informers = append(informers, p.start(s.informerOf("kind"+name)))
		}
		time.Sleep(2 * time.Second)
		s.takeRequests()
		s.interceptWith(func(*http.Request) (*http.Response, error) { time.Sleep(listTime); return nil, nil })
		p.win()
		p.catchUpWithin(7*listTime, informers...)
		if sent := len(s.takeRequests()); sent != len(informers) || len(p.log) > 0 {
			t.Errorf("it sent %d requests for %d kinds, and logged %q", sent, len(informers), p.log)
		}
	})
}

func TestResourceWithManyInformersDoesNotHoldUpAnother(t *testing.T) {
	const listTime = 100 * time.Millisecond
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		many, one := p.runMany(s, "", 200), p.run(s.informerOf("widgets"))
		s.interceptWith(func(*http.Request) (*http.Response, error) { time.Sleep(listTime); return nil, nil })

		// The other resource asks when all of these are already in line.
		p.win()
		result := p.startCatchUp(many...)
		synctest.Wait()
		p.within(2*listTime, one.Await)
		time.Sleep(time.Second)
		wantDone(t, result)
	})
}
