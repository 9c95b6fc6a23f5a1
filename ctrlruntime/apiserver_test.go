package ctrlruntime

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path"
	"strconv"
	"sync"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/sleep"
)

var kinds = map[string]string{"configmaps": "ConfigMap", "secrets": "Secret"}

// These are refusals that have no status.
const (
	noAnswer     = -1
	noConnection = -2
)

// An apiServer is a transport and a REST mapper that serve ConfigMaps and Secrets,
// which can be created and no more. It accepts every write after 20 ms, and only
// counts it.
type apiServer struct {
	meta.RESTMapper

	mu       sync.Mutex
	objects  []metav1.PartialObjectMetadata // the resource version of each is its index plus two
	changed  chan struct{}
	refusals map[string]int // by resource: the status of every request, and its watches are silent
	unmapped map[string]bool
	watches  map[string]int
	writes   map[string]int
	lists    map[string]int
	listTime map[string]time.Duration
}

func newAPIServer() *apiServer {
	mapper := meta.NewDefaultRESTMapper([]schema.GroupVersion{corev1.SchemeGroupVersion})
	for _, kind := range kinds {
		mapper.Add(corev1.SchemeGroupVersion.WithKind(kind), meta.RESTScopeNamespace)
		mapper.Add(corev1.SchemeGroupVersion.WithKind(kind+"List"), meta.RESTScopeNamespace)
	}
	return &apiServer{
		RESTMapper: mapper, changed: make(chan struct{}),
		refusals: map[string]int{}, unmapped: map[string]bool{}, watches: map[string]int{}, writes: map[string]int{},
		lists: map[string]int{}, listTime: map[string]time.Duration{},
	}
}

func (s *apiServer) config() *rest.Config {
	return &rest.Config{Host: "http://127.0.0.1", Transport: s, ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON}}
}

func (s *apiServer) mapper(*rest.Config, *http.Client) (meta.RESTMapper, error) { return s, nil }

func (s *apiServer) change(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
	close(s.changed)
	s.changed = make(chan struct{})
}

func (s *apiServer) create(resource, name string) {
	s.change(func() {
		s.objects = append(s.objects, metav1.PartialObjectMetadata{
			TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: kinds[resource]},
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, ResourceVersion: strconv.Itoa(len(s.objects) + 2)},
		})
	})
}

func (s *apiServer) refuse(resource string, status int) {
	s.change(func() { s.refusals[resource] = status })
}

func (s *apiServer) setMapped(kind string, mapped bool) {
	s.change(func() { s.unmapped[kind] = !mapped })
}

func (s *apiServer) count(counts map[string]int, resource string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return counts[resource]
}

func (s *apiServer) RESTMapping(kind schema.GroupKind, versions ...string) (*meta.RESTMapping, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unmapped[kind.Kind] {
		return nil, &meta.NoKindMatchError{GroupKind: kind}
	}
	return s.RESTMapper.RESTMapping(kind, versions...)
}

func (s *apiServer) RoundTrip(req *http.Request) (*http.Response, error) {
	resource, query := path.Base(req.URL.Path), req.URL.Query()
	if req.Method != http.MethodGet {
		time.Sleep(20 * time.Millisecond)
		s.change(func() { s.writes[resource]++ })
		return respond(http.StatusCreated, req.Body), nil
	}

	if !query.Has("watch") {
		s.mu.Lock()
		takes := s.listTime[resource]
		if query.Get("limit") != "1" { // which only asks for the server's version
			s.lists[resource]++
		}
		s.mu.Unlock()
		if takes > 0 && !sleep.For(req.Context(), takes) {
			return nil, req.Context().Err()
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	// A refusal can also be for one namespace, as in "yard/secrets".
	if status := s.refusals[path.Base(path.Dir(req.URL.Path))+"/"+resource]; status != 0 {
		return refusal(status), nil
	}
	for s.refusals[resource] == noAnswer {
		changed := s.changed
		s.mu.Unlock()
		select {
		case <-changed:
		case <-req.Context().Done():
		}
		if s.mu.Lock(); req.Context().Err() != nil {
			return nil, req.Context().Err()
		}
	}
	switch {
	case s.refusals[resource] == noConnection:
		return nil, syscall.ECONNREFUSED
	case s.refusals[resource] != 0:
		return refusal(s.refusals[resource]), nil
	case query.Has("sendInitialEvents"):
		return refusal(http.StatusUnprocessableEntity), nil
	case query.Has("watch"):
		s.watches[resource]++
		since, _ := strconv.Atoi(query.Get("resourceVersion"))
		reader, writer := io.Pipe()
		ctx, cancel := context.WithCancel(req.Context())
		context.AfterFunc(ctx, func() { writer.CloseWithError(ctx.Err()) })
		go s.stream(ctx, writer, resource, max(0, since-1))
		return respond(http.StatusOK, watchBody{reader, cancel}), nil
	}
	list := metav1.PartialObjectMetadataList{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: kinds[resource] + "List"},
		ListMeta: metav1.ListMeta{ResourceVersion: strconv.Itoa(len(s.objects) + 1)},
		Items:    []metav1.PartialObjectMetadata{},
	}
	for _, object := range s.objects {
		if object.Kind == kinds[resource] {
			list.Items = append(list.Items, object)
		}
	}
	return respondJSON(http.StatusOK, list), nil
}

func (s *apiServer) stream(ctx context.Context, w io.Writer, resource string, sent int) {
	for ctx.Err() == nil {
		s.mu.Lock()
		objects, changed, silent := s.objects, s.changed, s.refusals[resource] != 0
		s.mu.Unlock()
		for ; !silent && sent < len(objects); sent++ {
			if objects[sent].Kind == kinds[resource] {
				object, _ := json.Marshal(objects[sent])
				fmt.Fprintf(w, `{"type":"ADDED","object":%s}`+"\n", object)
			}
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

type watchBody struct {
	io.Reader
	cancel func()
}

func (b watchBody) Close() error { b.cancel(); return nil }

func respond(status int, body io.ReadCloser) *http.Response {
	return &http.Response{StatusCode: status, Header: http.Header{"Content-Type": {runtime.ContentTypeJSON}}, Body: body}
}

func respondJSON[T any](status int, value T) *http.Response {
	body, _ := json.Marshal(value)
	return respond(status, io.NopCloser(bytes.NewReader(body)))
}

func refusal(status int) *http.Response {
	return respondJSON(status, metav1.Status{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"},
		Status:   metav1.StatusFailure, Code: int32(status), Message: "the test says " + http.StatusText(status),
	})
}
