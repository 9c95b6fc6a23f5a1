package catchup

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	corev1informers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/internal/tap"
)

// These are the tap's figures, as the documentation gives them.
const (
	pageSize      = 500
	probeInterval = 900 * time.Millisecond
	silenceLimit  = 80 * time.Second
)

var (
	sizes   = map[string][]string{"small": numbered(3), "large": numbered(pageSize + 1)}
	changes = map[string]func(*apiServer){
		"an update":             func(s *apiServer) { s.put("0") },
		"a create":              func(s *apiServer) { s.put("new") },
		"a delete":              func(s *apiServer) { s.remove("0") },
		"two updates of one":    func(s *apiServer) { s.put("0"); s.put("0") },
		"a create and a delete": func(s *apiServer) { s.put("new"); s.remove("0") },
		"a delete and a create": func(s *apiServer) { s.remove("0"); s.put("new") },
	}
)

func TestWaitsForEveryMissedChange(t *testing.T) {
	for size, names := range sizes {
		for name, miss := range changes {
			t.Run(size+"/"+name, func(t *testing.T) {
				inProcess(t, func(t *testing.T, p *process) {
					s := newAPIServer(names...)
					informer := p.run(s.informer())
					s.lag()
					miss(s)
					s.writeElsewhere()

					result := p.startCatchUp(informer)
					for more := true; more; more = s.deliver() {
						wantWaiting(t, result, 2*reminderInterval)
					}
					wantDone(t, result)
					s.wantCurrent(t, informer)
				})
			})
		}
	}
}

func TestQuietResourceTakesOneConsistentListOfItsOwnScope(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a", "b")
		informer := p.run(s.informer())
		s.writeElsewhere()
		s.takeRequests()
		p.catchUpWithin(0, informer)

		lists := s.takeRequests()
		if len(lists) != 1 {
			t.Fatalf("got %d requests, want 1", len(lists))
		}
		if got, want := lists[0].URL.RequestURI(), "/api/v1/namespaces/shop/configmaps?labelSelector=tier%3Dweb&limit=500"; got != want {
			t.Errorf("it listed %s, want %s", got, want)
		}
		if accept := lists[0].Header.Get("Accept"); !strings.Contains(accept, "PartialObjectMetadataList") {
			t.Errorf("it asked for %s, want metadata only", accept)
		}
	})
}

func TestChangesAfterTheListNeedNoRebuild(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a", "b")
		informer := p.run(s.informer())
		s.lag()
		s.put("a")
		result := p.startCatchUp(informer)
		wantWaiting(t, result, 100*time.Millisecond)

		s.remove("a")
		s.put("b")
		s.put("c")
		s.change(func() { s.lagging = false })
		wantDone(t, result)
		if p.logged("Rebuilding") > 0 {
			t.Errorf("it rebuilt a store that was right: %q", p.log)
		}
	})
}

func TestInterruptionNamesWhatWasAwaited(t *testing.T) {
	for want, spoil := range map[string]func(*apiServer){
		`behind on 1 of 2 objects, such as "shop/a"`: func(s *apiServer) { s.lag(); s.put("a") },
		"objects that have been deleted":             func(s *apiServer) { s.lag(); s.remove("a") },
		"500 Internal Server Error: etcd is on fire": func(s *apiServer) { s.interceptWith(withStatus(500, "etcd is on fire")) },
		"did not answer in time":                     func(s *apiServer) { s.interceptWith(hanging) },
	} {
		t.Run(want, func(t *testing.T) {
			inProcess(t, func(t *testing.T, p *process) {
				s := newAPIServer("a", "b")
				informer := p.run(s.informer())
				spoil(s)
				ctx, cancel := context.WithTimeout(p.ctx, 2*time.Minute)
				defer cancel()

				err := All(ctx, []*Informer{informer})
				wantText(t, err, "configmaps in namespace shop", want)
				if !errors.Is(err, context.DeadlineExceeded) {
					t.Errorf("got %v, want the context's error", err)
				}
			})
		})
	}
}

func TestTransformThatDropsTheVersionIsNamedAndStillCatchesUp(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		informer := s.informer()
		_ = informer.SetTransform(func(object any) (any, error) {
			object.(*corev1.ConfigMap).ResourceVersion = ""
			return object, nil
		})
		followed := p.run(informer)
		s.writeElsewhere()
		p.catchUpWithin(6*time.Second, followed)
		if p.logged("keep that field in the informer's transform") == 0 {
			t.Errorf("the log does not name the transform: %q", p.log)
		}
	})
}

func TestUntappedInformerIsFoundAfterItsSync(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		client := kubernetes.NewForConfigOrDie(newAPIServer("a").config())
		informers := []*Informer{p.run(corev1informers.NewConfigMapInformer(client, "shop", 0, nil))}
		if err := All(p.ctx, informers); !errors.Is(err, errUntapped) {
			t.Errorf("got %v, want %v", err, errUntapped)
		}

		var reported error
		ctx, cancel := context.WithTimeout(p.ctx, time.Hour)
		defer cancel()
		if err := AwaitUsable(ctx, informers, func(err error) { reported = err }); err == nil || !errors.Is(reported, errUntapped) {
			t.Errorf("got %v and the report %v, want an endless wait and %v", err, reported, errUntapped)
		}

		unelected := &process{t: t, ctx: t.Context()}
		informers = []*Informer{unelected.run(corev1informers.NewConfigMapInformer(client, "shop", 0, nil))}
		if err := errors.Join(All(t.Context(), informers), AwaitUsable(t.Context(), informers, nil)); err != nil {
			t.Errorf("without an election, got %v", err)
		}
	})
}

func forbidLists(req *http.Request) (*http.Response, error) {
	if req.URL.Query().Has("watch") {
		return nil, nil
	}
	return withStatus(http.StatusForbidden, "cannot list")(req)
}

func TestMissingListPermissionIsFoundAfterTheSync(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		s.interceptWith(forbidLists)
		informers := []*Informer{p.run(s.informer())}

		var reported atomic.Pointer[error]
		result := make(chan error, 1)
		go func() { result <- AwaitUsable(p.ctx, informers, func(err error) { reported.Store(&err) }) }()
		wantWaiting(t, result, time.Minute)
		wantText(t, *reported.Load(), "configmaps in namespace shop", "cannot list", "grant list")
		s.interceptWith(nil)
		time.Sleep(retry.LongestPause)
		wantDone(t, result)
	})
}

func TestResourceThatIsGoneOrForbiddenIsNeverProved(t *testing.T) {
	for code, reason := range map[int32]string{http.StatusNotFound: "NotFound", http.StatusForbidden: "Forbidden"} {
		t.Run(reason, func(t *testing.T) {
			inProcess(t, func(t *testing.T, p *process) {
				s := newAPIServer("a")
				healthy, refused := p.run(s.informer()), p.run(s.informerIn("closed"))
				s.interceptWith(only("closed", withStatus(code, "the server's reason")))
				result := p.startCatchUp(healthy, refused)
				wantWaiting(t, result, time.Minute)

				problems := p.problems.List()
				if len(problems) == 0 || problems[0].Resource != "configmaps" || problems[0].Reason != reason {
					t.Fatalf("got the problems %v, want configmaps and %s", problems, reason)
				}
				wantText(t, problems[0].Err, "the server's reason")
				time.Sleep(time.Hour)
				if n := p.logged("informer's request failed"); n != 1 {
					t.Errorf("it logged the failure %d times in an hour, want once", n)
				}
				wantWaiting(t, result, time.Minute)

				s.put("b")
				s.interceptWith(nil)
				time.Sleep(2 * retry.LongestPause)
				wantDone(t, result)
				s.wantCurrent(t, refused)
				if problems := p.problems.List(); len(problems) > 0 {
					t.Errorf("after the repair, got the problems %v", problems)
				}
			})
		})
	}
}

func TestBriefRefusalIsNoReasonToGoOnWithAnOldStore(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		informer := p.run(s.informer())
		s.silenceOpenWatches()
		s.put("a")
		s.interceptWith(withStatus(http.StatusForbidden, "the server is starting"))
		time.AfterFunc(refusalGrace/2, func() { s.interceptWith(nil) })
		p.catchUpWithin(10*time.Second, informer)
		s.wantCurrent(t, informer)
	})
}

func TestListUsesTheInformersOwnHostAndCredentials(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		s := newAPIServer("a")
		original := s.config()
		original.BearerToken = "original"
		changed := tap.Config(original)
		changed.Host, changed.BearerToken, changed.Impersonate = "http://127.0.0.2", "other", rest.ImpersonationConfig{UserName: "guest"}
		informer := p.run(corev1informers.NewConfigMapInformer(kubernetes.NewForConfigOrDie(changed), "shop", 0, nil))
		s.takeRequests()
		p.catchUpWithin(0, informer)

		list := s.takeRequests()[0]
		if got, want := list.URL.Host+" "+list.Header.Get("Authorization")+" "+list.Header.Get("Impersonate-User"), "127.0.0.2 Bearer other guest"; got != want {
			t.Errorf("it listed as %q, want %q", got, want)
		}
	})
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func TestExpiredCredentialsAreReplaced(t *testing.T) {
	inProcess(t, func(_ *testing.T, p *process) {
		s := newAPIServer("a")
		var token atomic.Value
		token.Store("first")
		cfg := tap.Config(s.config())
		cfg.Wrap(func(next http.RoundTripper) http.RoundTripper {
			return roundTripper(func(req *http.Request) (*http.Response, error) {
				req.Header.Set("Authorization", token.Load().(string))
				return next.RoundTrip(req)
			})
		})
		informer := p.run(corev1informers.NewConfigMapInformer(kubernetes.NewForConfigOrDie(cfg), "shop", 0, nil))
		token.Store("second")
		s.interceptWith(func(req *http.Request) (*http.Response, error) {
			if req.Header.Get("Authorization") != "second" {
				return respond(http.StatusUnauthorized, http.NoBody), nil
			}
			return nil, nil
		})
		p.catchUpWithin(retry.FirstPause, informer)
	})
}

func TestWaitsForTrackedHandlers(t *testing.T) {
	for name, change := range changes {
		t.Run(name, func(t *testing.T) {
			inProcess(t, func(t *testing.T, p *process) {
				s := newAPIServer(numbered(50)...)
				tracked := Track(s.informer())
				var informer *Informer
				built := cache.NewStore(cache.DeletionHandlingMetaNamespaceKeyFunc)
				slowly := func(apply func(any) error) func(any) {
					return func(object any) { time.Sleep(time.Second); _ = apply(object) }
				}
				_, _ = tracked.AddEventHandler(cache.ResourceEventHandlerFuncs{
					AddFunc:    slowly(built.Add),
					UpdateFunc: func(_, object any) { slowly(built.Update)(object) },
					DeleteFunc: slowly(built.Delete),
				})
				wantHandled := func() {
					t.Helper()
					p.catchUpWithin(time.Minute, informer)
					stored := informer.GetStore().List()
					differs := func(object any) bool { got, _, _ := built.Get(object); return got != object }
					if len(built.List()) != len(stored) || slices.ContainsFunc(stored, differs) {
						t.Fatalf("the handler has not seen the store: it has %d of %d objects", len(built.List()), len(stored))
					}
				}
				informer = p.start(tracked)
				wantHandled()
				change(s)
				wantHandled()
			})
		})
	}
}

func TestRemovedHandlerIsNotWaitedFor(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		informer := p.run(Track(newAPIServer("a").informer()))
		registration, _ := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: func(any) { <-p.ctx.Done() }})
		result := p.startCatchUp(informer)
		wantWaiting(t, result, time.Minute)
		_ = informer.RemoveEventHandler(registration)
		wantDone(t, result)
	})
}

func TestBlockedHandlerIsNamedAndHoldsUpNoRead(t *testing.T) {
	inProcess(t, func(t *testing.T, p *process) {
		tracked := Track(newAPIServer("a").informer())
		_, _ = tracked.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: func(any) { <-p.ctx.Done() }})
		informer := p.run(tracked)
		p.win()
		p.within(0, informer.Await)

		ctx, cancel := context.WithTimeout(p.ctx, time.Minute)
		defer cancel()
		wantText(t, All(ctx, []*Informer{informer}), "handler that was added at catchup_test.go:")
	})
}
