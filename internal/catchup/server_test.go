package catchup

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	corev1informers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A server holds the ConfigMaps of one namespace. Its watch delivers changes only
// when it is told to.
type server struct {
	mu      sync.Mutex
	version int
	objects map[string]*corev1.ConfigMap
	held    []event
	stream  *json.Encoder
	// replayEnd is the event, if any, with which a second watch ends.
	replayEnd watch.EventType
	// intercept may answer a request in the server's place.
	intercept func(*http.Request) (*http.Response, error)
	lists     []*http.Request
}

type event struct {
	Type   watch.EventType   `json:"type"`
	Object *corev1.ConfigMap `json:"object"`
}

func newServer(names ...string) *server {
	s := &server{objects: map[string]*corev1.ConfigMap{}}
	for _, name := range names {
		s.put(name)
	}
	s.held = nil
	return s
}

func (s *server) stamp(name string) *corev1.ConfigMap {
	return &corev1.ConfigMap{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, ResourceVersion: strconv.Itoa(s.version)},
	}
}

func (s *server) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *server) put(name string) {
	s.locked(func() {
		s.version++
		s.objects[name] = s.stamp(name)
		s.held = append(s.held, event{watch.Modified, s.objects[name]})
	})
}

func (s *server) remove(name string) {
	s.locked(func() {
		s.version++
		delete(s.objects, name)
		s.held = append(s.held, event{watch.Deleted, s.stamp(name)})
	})
}

// writeElsewhere moves the version on with no event.
func (s *server) writeElsewhere() { s.locked(func() { s.version++ }) }

// deliver sends the oldest event that is held, and reports whether more are.
func (s *server) deliver() (more bool) {
	var next event
	var stream *json.Encoder
	s.locked(func() { next, s.held, stream, more = s.held[0], s.held[1:], s.stream, len(s.held) > 1 })
	_ = stream.Encode(next)
	return more
}

func (s *server) interceptWith(f func(*http.Request) (*http.Response, error)) {
	s.locked(func() { s.intercept = f })
}

func (s *server) listed() (lists []*http.Request) {
	s.locked(func() { lists = slices.Clone(s.lists) })
	return lists
}

func (s *server) RoundTrip(req *http.Request) (*http.Response, error) {
	var intercept func(*http.Request) (*http.Response, error)
	s.locked(func() {
		if intercept = s.intercept; !req.URL.Query().Has("watch") {
			s.lists = append(s.lists, req)
		}
	})
	if intercept != nil {
		if resp, err := intercept(req); resp != nil || err != nil {
			return resp, err
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	objects, end := slices.Collect(maps.Values(s.objects)), s.stamp("")
	if !req.URL.Query().Has("watch") {
		list := corev1.ConfigMapList{ListMeta: metav1.ListMeta{ResourceVersion: end.ResourceVersion}}
		for _, object := range objects {
			list.Items = append(list.Items, *object)
		}
		body, err := json.Marshal(list)
		return answer(http.StatusOK, bytes.NewReader(body)), err
	}

	var initial bytes.Buffer
	if !req.URL.Query().Has("sendInitialEvents") {
		for _, change := range s.held {
			_ = json.NewEncoder(&initial).Encode(change)
		}
		if s.replayEnd != "" {
			_ = json.NewEncoder(&initial).Encode(event{s.replayEnd, end})
		}
		return answer(http.StatusOK, &initial), nil
	}
	for _, object := range objects {
		_ = json.NewEncoder(&initial).Encode(event{watch.Added, object})
	}
	end.Annotations = map[string]string{metav1.InitialEventsAnnotationKey: "true"}
	_ = json.NewEncoder(&initial).Encode(event{watch.Bookmark, end})
	changes, stream := io.Pipe()
	s.stream = json.NewEncoder(stream)
	context.AfterFunc(req.Context(), func() { _ = stream.Close() })
	return answer(http.StatusOK, io.MultiReader(&initial, changes)), nil
}

func answer(status int, body io.Reader) *http.Response {
	return &http.Response{StatusCode: status, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(body)}
}

func refuse(status int) *http.Response { return answer(status, http.NoBody) }

func (s *server) config() *rest.Config {
	return &rest.Config{Host: "http://127.0.0.1", QPS: -1, Transport: s}
}

func (s *server) informer() cache.SharedIndexInformer {
	return corev1informers.NewFilteredConfigMapInformer(kubernetes.NewForConfigOrDie(Tap(s.config())), "shop", 0, nil,
		func(o *metav1.ListOptions) { o.LabelSelector = "tier=web" })
}

// run follows informer until the test ends, and returns once it is idle.
func run(t *testing.T, informer cache.SharedIndexInformer) *Informer {
	t.Helper()
	followed, err := Follow(informer)
	if err != nil {
		t.Fatal(err)
	}
	_ = followed.SetWatchErrorHandlerWithContext(func(context.Context, *cache.Reflector, error) {})
	var running sync.WaitGroup
	running.Go(func() { followed.RunWithContext(quiet(t)) })
	t.Cleanup(running.Wait)
	synctest.Wait()
	return followed
}

func quiet(t *testing.T) context.Context { return klog.NewContext(t.Context(), klog.Logger{}) }
