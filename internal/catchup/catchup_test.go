package catchup

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/watch"
	corev1informers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
)

func startCatchUp(ctx context.Context, informers ...*Informer) <-chan error {
	result := make(chan error, 1)
	go func() { result <- All(ctx, informers) }()
	return result
}

func wantWaiting(t *testing.T, result <-chan error) {
	t.Helper()
	select {
	case err := <-result:
		t.Fatalf("it returned %v with the cache still behind", err)
	case <-time.After(2 * reminderInterval):
	}
}

func wantDone(t *testing.T, result <-chan error) {
	t.Helper()
	select {
	case err := <-result:
		if err != nil {
			t.Fatal(err)
		}
	case <-time.After(2 * lastRetry):
		t.Fatal("it still waits for a cache that has caught up")
	}
}

func wantText(t *testing.T, err error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got the error %v, want one with %q", err, phrase)
		}
	}
}

func numbered(n int) (names []string) {
	for i := range n {
		names = append(names, strconv.Itoa(i))
	}
	return names
}

func TestWaitsForEveryMissedChange(t *testing.T) {
	for size, names := range map[string][]string{"small": numbered(3), "large": numbered(largeStore)} {
		for name, miss := range map[string]func(*server){
			"an update":             func(s *server) { s.put("0") },
			"a create":              func(s *server) { s.put("new") },
			"a delete":              func(s *server) { s.remove("0") },
			"two updates of one":    func(s *server) { s.put("0"); s.put("0") },
			"a create and a delete": func(s *server) { s.put("new"); s.remove("0") },
			"a delete and a create": func(s *server) { s.remove("0"); s.put("new") },
		} {
			t.Run(size+"/"+name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					s := newServer(names...)
					informer := run(t, s.informer())
					miss(s)
					s.writeElsewhere()

					result := startCatchUp(quiet(t), informer)
					for more := true; more; more = s.deliver() {
						wantWaiting(t, result)
					}
					wantDone(t, result)
				})
			})
		}
	}
}

func TestQuietResourceTakesOneConsistentListOfItsOwnScope(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer("a", "b")
		informer := run(t, s.informer())
		s.writeElsewhere()
		wantDone(t, startCatchUp(quiet(t), informer))

		lists := s.listed()
		if len(lists) != 1 {
			t.Fatalf("got %d lists, want 1", len(lists))
		}
		if got, want := lists[0].URL.RequestURI(), "/api/v1/namespaces/shop/configmaps?labelSelector=tier%3Dweb"; got != want {
			t.Errorf("it listed %s, want %s", got, want)
		}
		if accept := lists[0].Header.Get("Accept"); !strings.Contains(accept, "PartialObjectMetadataList") {
			t.Errorf("it asked for %s, want metadata only", accept)
		}
	})
}

func TestChangesAfterTheListDoNotHoldItUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer("a", "b")
		informer := run(t, s.informer())
		s.put("a")
		result := startCatchUp(quiet(t), informer)
		wantWaiting(t, result)

		s.remove("a")
		s.put("c")
		for s.deliver() {
		}
		wantDone(t, result)
	})
}

func stallFullLists(req *http.Request) (*http.Response, error) {
	if query := req.URL.Query(); !query.Has("limit") && !query.Has("watch") {
		<-req.Context().Done()
	}
	return nil, req.Context().Err()
}

func TestReplayProvesALargeStoreOnlyByABookmark(t *testing.T) {
	for _, end := range []watch.EventType{watch.Bookmark, watch.Error, ""} {
		t.Run(string(end), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newServer(numbered(largeStore)...)
				s.replayEnd = end
				informer := run(t, s.informer())
				s.interceptWith(stallFullLists)
				s.put("brief")
				s.remove("brief")
				s.writeElsewhere()

				result := startCatchUp(quiet(t), informer)
				for more := true; more; more = s.deliver() {
					wantWaiting(t, result)
				}
				if end == watch.Bookmark {
					wantDone(t, result)
				} else {
					wantWaiting(t, result)
				}
			})
		})
	}
}

func TestBusyLargeStoreNeedNotWaitForItsList(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer(numbered(largeStore)...)
		informer := run(t, s.informer())
		s.interceptWith(stallFullLists)

		wantDone(t, startCatchUp(quiet(t), informer))
		if n := len(s.listed()); n != 1 {
			t.Errorf("a store at the present version took %d lists, want 1", n)
		}

		s.writeElsewhere()
		result := startCatchUp(quiet(t), informer)
		wantWaiting(t, result)
		s.put("next")
		s.deliver()
		wantDone(t, result)
	})
}

func TestFailedListIsRetriedAsTheServerAsks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer("a")
		informer := run(t, s.informer())
		s.interceptWith(func(*http.Request) (*http.Response, error) {
			s.interceptWith(nil)
			resp := refuse(http.StatusTooManyRequests)
			resp.Header.Set("Retry-After", "7")
			return resp, nil
		})
		began := time.Now()
		if err := All(quiet(t), []*Informer{informer}); err != nil || time.Since(began) != 7*time.Second {
			t.Errorf("got %v after %v, want nil after 7s", err, time.Since(began))
		}
	})
}

func TestInterruptionNamesWhatWasAwaited(t *testing.T) {
	for want, spoil := range map[string]func(*server){
		`behind on 1 of 2 objects, such as "shop/a"`: func(s *server) { s.put("a") },
		"objects that have been deleted":             func(s *server) { s.remove("a") },
		"403 Forbidden": func(s *server) {
			s.interceptWith(func(*http.Request) (*http.Response, error) { return refuse(http.StatusForbidden), nil })
		},
	} {
		t.Run(want, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newServer("a", "b")
				informer := run(t, s.informer())
				spoil(s)
				ctx, cancel := context.WithTimeout(quiet(t), 2*time.Minute)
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

func TestTransformThatDropsTheVersionIsNamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer("a")
		informer := s.informer()
		_ = informer.SetTransform(func(object any) (any, error) {
			object.(*corev1.ConfigMap).ResourceVersion = ""
			return object, nil
		})
		followed := run(t, informer)
		s.writeElsewhere()
		ctx, cancel := context.WithTimeout(quiet(t), time.Minute)
		defer cancel()
		wantText(t, All(ctx, []*Informer{followed}), "keep that field in the informer's transform")
	})
}

func TestUntappedInformerCannotCatchUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := kubernetes.NewForConfigOrDie(newServer("a").config())
		informer := run(t, corev1informers.NewConfigMapInformer(client, "shop", 0, nil))
		if err := informer.catchUp(quiet(t)); !errors.Is(err, errUntapped) {
			t.Errorf("got %v, want %v", err, errUntapped)
		}
	})
}

func TestEndpointNames(t *testing.T) {
	for path, want := range map[string]string{
		"/api/v1/nodes":                              "nodes",
		"/api/v1/namespaces":                         "namespaces",
		"/api/v1/namespaces/shop/pods":               "pods in namespace shop",
		"/apis/apps/v1/deployments":                  "deployments.apps",
		"/apis/apps/v1/namespaces/apis/deployments":  "deployments.apps in namespace apis",
		"/clusters/east/apis/example.com/v1/widgets": "widgets.example.com",
	} {
		if got := newListEndpoint(nil, &url.URL{Path: path}).String(); got != want {
			t.Errorf("%s is called %q, want %q", path, got, want)
		}
	}
}
