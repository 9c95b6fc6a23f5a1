package catchup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1informers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/internal/tap"
)

func refusingConnections(*http.Request) (*http.Response, error) { return nil, syscall.ECONNREFUSED }

// failingInTheStream accepts a streaming list and then sends an error event, after
// which a reflector tries again without telling anyone.
func failingInTheStream(req *http.Request) (*http.Response, error) {
	if !isStreamingList(req) {
		return withStatus(http.StatusInternalServerError, "conversion webhook for Widget failed")(req)
	}
	const event = `{"type":"ERROR","object":{"kind":"Status","apiVersion":"v1","status":"Failure","code":429,"reason":"TooManyRequests"}}`
	return respond(http.StatusOK, io.NopCloser(strings.NewReader(event))), nil
}

func TestSaysWhyItCannotSyncAndRecovers(t *testing.T) {
	for name, tc := range map[string]struct {
		intercept roundTripper
		reasons   []string
		recovery  time.Duration
	}{
		"forbidden":          {withStatus(403, "no role"), []string{"no role: grant list and watch"}, retry.LongestPause + rebuildTime},
		"no CRD":             {answering(404), []string{"install its CustomResourceDefinition", "informers.Await"}, retry.LongestPause + rebuildTime},
		"throttled":          {answering(429), []string{"429 Too Many Requests"}, 2 * probeInterval},
		"refused":            {refusingConnections, []string{"refused"}, 2 * probeInterval},
		"broken watch cache": {withStatus(429, "storage is (re)initializing"), []string{"storage is (re)initializing"}, 2 * probeInterval},
		"error event":        {failingInTheStream, []string{"conversion webhook for Widget failed", "informers.Await"}, retry.LongestPause + rebuildTime},
	} {
		t.Run(name, func(t *testing.T) {
			inProcess(t, func(t *testing.T, p *process) {
				s := newAPIServer("a")
				s.interceptWith(tc.intercept)
				informers := []*Informer{p.run(s.informer())}

				var reported error
				ctx, cancel := context.WithTimeout(p.ctx, time.Second)
				defer cancel()
				err := AwaitSync(ctx, informers, func(reason error) { reported = reason })
				wantText(t, reported, append(tc.reasons, "configmaps in namespace shop")...)
				wantText(t, err, tc.reasons...)

				time.Sleep(10 * time.Minute) // so that any backoff is at its longest
				s.interceptWith(nil)
				p.within(tc.recovery, func(ctx context.Context) error { return AwaitSync(ctx, informers, func(error) {}) })
			})
		})
	}
}

func TestErrorHandlerHearsOfARefusal(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer()
		s.interceptWith(answering(http.StatusForbidden))
		informer := Wrap(s.informer())
		var heard atomic.Int32
		_ = informer.SetWatchErrorHandlerWithContext(func(context.Context, *cache.Reflector, error) { heard.Add(1) })
		ctx, cancel := context.WithTimeout(p.ctx, 3*time.Minute)
		defer cancel()
		if informer.RunWithContext(ctx); heard.Load() != 2 {
			t.Errorf("the handler was called %d times, want once at first and once later", heard.Load())
		}
	})
}

func TestLeaderDoesNotWaitOutTheBackoffOfACRDThatItInstalls(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		s.interceptWith(answering(http.StatusNotFound))
		informer := p.run(s.informer())
		time.Sleep(time.Minute)
		time.AfterFunc(300*time.Millisecond, func() { s.interceptWith(nil) })
		p.catchUpWithin(2*diagnosisInterval, informer)
		s.wantCurrent(t, informer)
	})
}

func TestStopsAtOnceDuringAnOutage(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer()
		s.interceptWith(refusingConnections)
		informer := Wrap(s.informer())
		ctx, cancel := context.WithTimeout(p.ctx, 10*time.Minute)
		defer cancel()
		began := time.Now()
		if informer.RunWithContext(ctx); time.Since(began) != 10*time.Minute || len(p.problems.List()) > 0 {
			t.Errorf("it stopped after %v with the problems %v, want 10m and none", time.Since(began), p.problems.List())
		}
	})
}

func TestTapLeavesOtherRequestsAlone(t *testing.T) {
	s := newAPIServer()
	s.interceptWith(refusingConnections)
	_, err := s.client.CoreV1().ConfigMaps("shop").List(t.Context(), metav1.ListOptions{})
	if n := len(s.takeRequests()); !errors.Is(err, syscall.ECONNREFUSED) || n != 1 {
		t.Errorf("got %v after %d requests, want a refusal after 1", err, n)
	}
}

func TestTappingTwiceChangesNothing(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		informer := p.run(corev1informers.NewConfigMapInformer(kubernetes.NewForConfigOrDie(tap.Config(tap.Config(s.config()))), "shop", 0, nil))
		s.lose(func(s *apiServer) { s.put("a") })
		s.bookmark()
		p.catchUpWithin(rebuildTime, informer)
		s.wantCurrent(t, informer)
	})
}

func (p *process) runMany(s *apiServer, prefix string, n int) (informers []*Informer) {
	for _, name := range numbered(n) {
		informers = append(informers, p.start(s.informerIn(prefix+name)))
	}
	time.Sleep(2 * time.Second)
	return informers
}

func TestSilentWatchesAreReopened(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		informers := p.runMany(s, "", 20)
		s.silenceOpenWatches()
		s.put("b")
		time.Sleep(silenceLimit + 5*time.Second)
		for _, informer := range informers {
			s.wantCurrent(t, informer)
		}
	})
}

func TestHealthyWatchesCostFewRequests(t *testing.T) {
	for bookmarks, most := range map[bool]int{true: 0, false: 2 * 17} {
		inProcess(t, func(t *testing.T, p *process) {
			s := newAPIServer("a")
			p.runMany(s, "", 50)
			s.takeRequests()
			for range 4 {
				time.Sleep(time.Minute)
				if s.writeElsewhere(); bookmarks {
					s.bookmark()
				}
			}
			if n := len(s.takeRequests()); n > most {
				t.Errorf("with bookmarks %v, it sent %d requests in four minutes, want at most %d", bookmarks, n, most)
			}
		})
	}
}

func TestInformersShareOneProbeInAnOutage(t *testing.T) {
	for name, outage := range map[string]roundTripper{
		"503": answering(http.StatusServiceUnavailable), "refused": refusingConnections, "500": withStatus(500, "etcdserver: no leader"),
	} {
		for _, n := range []int{2, 100} {
			t.Run(fmt.Sprint(name, "/", n), func(t *testing.T) {
				inProcess(t, func(t *testing.T, p *process) {
					s := newAPIServer("a")
					// These fail for a reason of their own, and must not hold up the others.
					ownTrouble := only("aggregated", withStatus(http.StatusServiceUnavailable, "the service is down"))
					s.interceptWith(ownTrouble)
					p.runMany(s, "aggregated", 20)
					informers := p.runMany(s, "", n)

					s.interceptWith(outage)
					s.cutConnection()
					time.Sleep(30 * time.Second)
					s.takeRequests()
					time.Sleep(time.Minute)
					// A few more are sent when a failure is returned to a reflector.
					if sent := len(s.takeRequests()); sent > int(time.Minute/probeInterval)*3/2 {
						t.Errorf("it sent %d requests in a minute", sent)
					}

					s.put("b")
					s.interceptWith(ownTrouble)
					time.Sleep(2 * time.Second)
					for _, informer := range informers {
						s.wantCurrent(t, informer)
					}
				})
			})
		}
	}
}

func TestResourceThatStaysDownAfterALongOutageCostsOneProbe(t *testing.T) {
	for _, down := range []string{"tenant0", "tenant1"} {
		inProcess(t, func(t *testing.T, p *process) {
			s := newAPIServer("a")
			informers := p.runMany(s, "tenant", 2)
			s.interceptWith(answering(http.StatusServiceUnavailable))
			s.cutConnection()
			time.Sleep(time.Minute)

			s.put("b")
			s.interceptWith(only(down, answering(http.StatusServiceUnavailable)))
			time.Sleep(4*probeInterval + time.Millisecond)
			for _, informer := range informers {
				if !strings.Contains(informer.String(), down) {
					s.wantCurrent(t, informer)
				}
			}
		})
	}
}

func TestCatchUpIsGentleOnTheServer(t *testing.T) {
	const listTime, maxConcurrent = 5 * time.Millisecond, 32
	for seats, tc := range map[int32]struct {
		within   time.Duration
		rejected int32
	}{100: {5 * listTime, 0}, 1: {time.Second + 160*listTime, maxConcurrent}} {
		inProcess(t, func(t *testing.T, p *process) {
			s := newAPIServer("a")
			informers := p.runMany(s, "", 160)
			var active, tooMany, rejected, consistent atomic.Int32
			s.interceptWith(func(req *http.Request) (*http.Response, error) {
				n := active.Add(1)
				defer active.Add(-1)
				if n > maxConcurrent {
					tooMany.Add(1)
				}
				if n > seats {
					rejected.Add(1)
					resp := respond(http.StatusTooManyRequests, http.NoBody)
					resp.Header.Set("Retry-After", "1")
					return resp, nil
				}
				if !req.URL.Query().Has("resourceVersion") {
					consistent.Add(1)
				}
				time.Sleep(listTime)
				return nil, nil
			})
			p.win()
			p.catchUpWithin(tc.within, informers...)
			if tooMany.Load() > 0 || rejected.Load() > tc.rejected || consistent.Load() > 2*maxConcurrent {
				t.Errorf("with %d seats: %d lists over the limit, %d rejected, %d consistent", seats, tooMany.Load(), rejected.Load(), consistent.Load())
			}
		})
	}
}

func TestRetryAfterIsHonoured(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		informer := p.run(s.informer())
		s.interceptWith(func(*http.Request) (*http.Response, error) {
			s.interceptWith(nil)
			resp := respond(http.StatusTooManyRequests, http.NoBody)
			resp.Header.Set("Retry-After", "7")
			return resp, nil
		})
		began := time.Now()
		if p.catchUpWithin(7*time.Second, informer); time.Since(began) != 7*time.Second {
			t.Errorf("it took %v, want 7s", time.Since(began))
		}
	})
}

func TestPlainListIsTriedIfOnlyWatchesFail(t *testing.T) {
	inProcess(t, func(_ *testing.T, p *process) {
		s := newAPIServer("a")
		s.interceptWith(only("watch=true", answering(http.StatusBadGateway)))
		informers := []*Informer{p.start(s.informer())}
		p.within(2*time.Second, func(ctx context.Context) error { return AwaitSync(ctx, informers, func(error) {}) })
	})
}

func TestErrorHandlerHearsOfAnOutage(t *testing.T) {
	for name, tc := range map[string]struct {
		outage roundTripper
		length time.Duration
		heard  bool
	}{
		"503":               {answering(http.StatusServiceUnavailable), 12 * time.Second, true},
		"500":               {withStatus(500, "etcdserver: no leader"), 12 * time.Second, true},
		"a bad certificate": {func(*http.Request) (*http.Response, error) { return nil, errors.New("x509: expired") }, 12 * time.Second, true},
		// client-go would not call the handler for this either, and would not list again.
		"refused connections": {refusingConnections, 12 * time.Second, false},
		"a moment of 503":     {answering(http.StatusServiceUnavailable), time.Second, false},
	} {
		t.Run(name, func(t *testing.T) {
			inProcess(t, func(t *testing.T, p *process) {
				s := newAPIServer("a")
				heard := make([]atomic.Int32, 50) // more than can get a turn to probe
				for n := range heard {
					informer := Wrap(s.informer())
					_ = informer.SetWatchErrorHandler(func(*cache.Reflector, error) { heard[n].Add(1) })
					go informer.RunWithContext(p.ctx)
				}
				time.Sleep(2 * time.Second)
				s.interceptWith(tc.outage)
				s.cutConnection()
				time.Sleep(tc.length)
				s.interceptWith(nil)
				time.Sleep(2 * time.Second)
				for n := range heard {
					if got := heard[n].Load(); (got > 0) != tc.heard {
						t.Fatalf("handler %d was called %d times", n, got)
					}
				}
				if relisted := slices.ContainsFunc(s.takeRequests(), isRelist); relisted != tc.heard {
					t.Errorf("it listed again: %v", relisted)
				}
			})
		})
	}
}

func TestCutWatchCostsOnlyANewWatch(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer(sizes["large"]...)
		informer := p.run(s.informer())
		p.win()
		p.within(0, informer.Await)
		s.takeRequests()
		for range 4 {
			time.Sleep(30 * time.Second)
			s.cutConnection()
		}
		time.Sleep(10 * time.Second)
		p.within(0, informer.BeforeRead)
		sent := s.takeRequests()
		if len(sent) != 4 || slices.ContainsFunc(sent, func(req *http.Request) bool { return !req.URL.Query().Has("watch") || isStreamingList(req) }) {
			t.Errorf("four cuts cost %q, want four watches", queries(sent))
		}
	})
}

func TestOutageCostsOneListOfOneObject(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer(sizes["large"]...)
		p.run(s.informer())
		s.interceptWith(refusingConnections)
		s.cutConnection()
		time.Sleep(time.Minute)
		s.interceptWith(nil)
		time.Sleep(time.Minute)
		lists := slices.DeleteFunc(s.takeRequests()[1:], func(req *http.Request) bool { return req.URL.Query().Has("watch") })
		if got := queries(lists); !slices.Equal(got, []string{"limit=1"}) {
			t.Errorf("it sent the lists %q", got)
		}
	})
}
