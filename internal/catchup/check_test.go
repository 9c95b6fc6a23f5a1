package catchup

import (
	"fmt"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/cache"
)

// rebuildTime is the longest that a reflector sleeps before its first new list.
const rebuildTime = 1700 * time.Millisecond

func TestStalledCatchUpIsRepairedStepByStep(t *testing.T) {
	for name, tc := range map[string]struct {
		spoil    func(*apiServer)
		within   time.Duration
		rebuilds int
	}{
		"by a new watch": {func(s *apiServer) { s.silenceOpenWatches(); s.put("a") }, 600 * time.Millisecond, 0},
		"by a rebuild":   {func(s *apiServer) { s.lose(func(s *apiServer) { s.put("a") }) }, 3700*time.Millisecond + rebuildTime, 1},
		"once its frozen connection has been closed": {func(s *apiServer) {
			s.freezeConnection()
			s.put("a")
			time.AfterFunc(4*time.Second, s.cutConnection)
		}, 5 * time.Second, 0},
	} {
		t.Run(name, func(t *testing.T) {
			inProcess(t, func(t *testing.T, p *process) {
				s := newAPIServer("a", "b")
				informer := p.run(s.informer())
				tc.spoil(s)
				p.catchUpWithin(tc.within, informer)
				s.wantCurrent(t, informer)
				if p.logged("Rebuilding the cache") != tc.rebuilds {
					t.Errorf("want %d rebuilds, and the log is %q", tc.rebuilds, p.log)
				}
			})
		})
	}
}

func TestCatchUpThatAdvancesIsLeftAlone(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer()
		informer := p.run(s.informer())
		s.lag()
		for _, name := range numbered(100) {
			s.put(name)
		}
		s.takeRequests()
		result := p.startCatchUp(informer)
		for more := true; more; more = s.deliver() {
			wantWaiting(t, result, 400*time.Millisecond)
		}
		wantDone(t, result)
		if requests := s.takeRequests(); len(requests) != 1 {
			t.Errorf("it sent %q, want one list", queries(requests))
		}
	})
}

func TestLostEventIsFoundAlthoughTheVersionHasMovedOn(t *testing.T) {
	for name, lost := range changes {
		for then, moveOn := range map[string]func(*apiServer){
			"to the list's": func(s *apiServer) { s.bookmark() },
			"by later updates": func(s *apiServer) {
				s.writeElsewhere()
				time.AfterFunc(time.Millisecond, func() { s.put("1"); s.put("2") })
			},
			"past the list's": func(s *apiServer) {
				s.lag()
				s.put("1")
				time.AfterFunc(time.Millisecond, func() { s.put("1"); s.change(func() { s.lagging = false }) })
			},
		} {
			t.Run(name+"/"+then, func(t *testing.T) {
				inProcess(t, func(t *testing.T, p *process) {
					s := newAPIServer(numbered(3)...)
					informer := p.run(s.informer())
					s.lose(lost)
					moveOn(s)
					p.catchUpWithin(rebuildTime, informer)
					s.wantCurrent(t, informer)
				})
			})
		}
	}
}

// restoreUnder leaves the informer with objects that the server no longer has.
func restoreUnder(s *apiServer, laterWrites int) {
	restore := s.backUp()
	s.put("0")
	for _, name := range numbered(20) {
		s.put("undone-" + name)
	}
	time.Sleep(time.Second)
	s.interceptWith(refusingConnections)
	restore()
	s.put("after")
	for range laterWrites {
		s.put("1")
	}
	time.Sleep(5 * time.Second)
	s.interceptWith(nil)
}

func TestRestoredEtcdIsNoticed(t *testing.T) {
	for size, names := range sizes {
		// With enough later writes, the server's version passes the store's again.
		for _, laterWrites := range []int{0, 100} {
			for _, wins := range []bool{true, false} {
				if !wins && laterWrites > 0 {
					continue // between wins, only the versions are compared
				}
				t.Run(fmt.Sprintf("%s/%d later writes/wins %v", size, laterWrites, wins), func(t *testing.T) {
					inProcess(t, func(t *testing.T, p *process) {
						s := newAPIServer(names...)
						informer := p.run(s.informer())
						restoreUnder(s, laterWrites)
						time.Sleep(time.Millisecond)
						if wins {
							p.catchUpWithin(rebuildTime, informer)
						} else {
							time.Sleep(probeInterval + rebuildTime)
						}
						s.wantCurrent(t, informer)
					})
				})
			}
		}
	}
}

func TestRebuildSendsHandlersTheUsualEvents(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("updated", "deleted")
		informer := p.run(s.informer())
		var mu sync.Mutex
		var events []string
		note := func(what string, object any) {
			name, _ := cache.DeletionHandlingObjectToName(object)
			mu.Lock()
			defer mu.Unlock()
			events = append(events, what+" "+name.Name)
		}
		_, _ = informer.AddEventHandler(cache.ResourceEventHandlerDetailedFuncs{
			AddFunc: func(object any, initial bool) {
				if !initial {
					note("add", object)
				}
			},
			UpdateFunc: func(_, object any) { note("update", object.(*corev1.ConfigMap)) },
			DeleteFunc: func(object any) { note("delete", object) },
		})
		s.lose(func(s *apiServer) { s.put("updated"); s.put("added"); s.remove("deleted") })
		s.bookmark()
		p.catchUpWithin(rebuildTime, informer)

		mu.Lock()
		defer mu.Unlock()
		if want := []string{"add added", "delete deleted", "update updated"}; !slices.Equal(slices.Sorted(slices.Values(events)), want) {
			t.Errorf("got %q, want %q", events, want)
		}
	})
}

func TestWinDuringARebuildWaitsForIt(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		informer := p.run(s.informer())
		restore := s.backUp()
		s.put("a")
		time.Sleep(time.Second)
		s.interceptWith(when(isRelist, answering(http.StatusTooManyRequests)))
		restore()
		time.Sleep(10 * time.Second)

		result := p.startCatchUp(informer)
		wantWaiting(t, result, 10*time.Second)
		s.interceptWith(nil)
		wantDone(t, result)
		s.wantCurrent(t, informer)
	})
}

func TestOverlappingCatchUpsBothEnd(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		informer := p.run(s.informer())
		s.lag()
		s.put("a")
		first := p.startCatchUp(informer)
		wantWaiting(t, first, time.Millisecond)
		second := p.startCatchUp(informer)
		wantWaiting(t, second, time.Millisecond)
		s.deliver()
		wantDone(t, first)
		wantDone(t, second)
	})
}

func TestLostEventIsFoundBeforeTheStoreReachesTheList(t *testing.T) {
	for _, name := range []string{"an update", "a create"} {
		inProcess(t, func(t *testing.T, p *process) {
			s := newAPIServer(numbered(3)...)
			informer := p.run(s.informer())
			s.lose(changes[name])
			s.put("1")
			s.writeElsewhere()
			p.catchUpWithin(rebuildTime, informer)
			s.wantCurrent(t, informer)
		})
	}
}

func TestRestoreThatUndoesOnlyAnUpdateIsNoticed(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		informer := p.run(s.informer())
		restore := s.backUp()
		s.put("a")
		time.Sleep(time.Second)
		restore()
		p.catchUpWithin(rebuildTime, informer)
		s.wantCurrent(t, informer)
	})
}
