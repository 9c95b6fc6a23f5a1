package lease

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"path"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

const (
	leasePath  = "/apis/coordination.k8s.io/v1/namespaces/ns/leases/operator"
	legacyPath = configMaps + "/old"
	podsPath   = "/api/v1/namespaces/ns/pods/"
)

// An apiServer speaks enough of the protocol for client-go. It is reached by
// pipes, so that it works on a fake clock.
type apiServer struct {
	server http.Server
	conns  chan net.Conn
	closed chan struct{}

	mu      sync.Mutex
	objects map[string]apiObject
	events  []watchEvent
	changed chan struct{}
	dials   int
	// intercept, if set, sees each request first and reports whether it answered.
	intercept func(http.ResponseWriter, *http.Request) bool
}

type watchEvent struct {
	Type   string          `json:"type"`
	Object json.RawMessage `json:"object"`
	path   string
}

func newAPIServer() *apiServer {
	s := &apiServer{conns: make(chan net.Conn), closed: make(chan struct{}), objects: map[string]apiObject{}, changed: make(chan struct{})}
	s.server.Handler = s
	go func() { _ = s.server.Serve(s) }()
	return s
}

// StartCluster is for the examples.
func StartCluster() (cfg *rest.Config, stop func()) {
	s := newAPIServer()
	return s.config(), s.close
}

func withAPIServer(t *testing.T, test func(*testing.T, *apiServer)) {
	synctest.Test(t, func(t *testing.T) {
		s := newAPIServer()
		t.Cleanup(s.close)
		synctest.Wait()
		test(t, s)
	})
}

func (s *apiServer) close() { _ = s.server.Close() }

func (s *apiServer) config() *rest.Config {
	return &rest.Config{Host: nowhere, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		s.locked(func() { s.dials++ })
		select {
		case s.conns <- server:
			return client, nil
		case <-s.closed:
			return nil, errRefused
		}
	}}
}

func (s *apiServer) Accept() (net.Conn, error) {
	select {
	case conn := <-s.conns:
		return conn, nil
	case <-s.closed:
		return nil, net.ErrClosed
	}
}

func (s *apiServer) Close() error   { close(s.closed); return nil }
func (s *apiServer) Addr() net.Addr { return &net.TCPAddr{} }

func (s *apiServer) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *apiServer) put(at string, object apiObject) {
	s.locked(func() { s.store(at, object, "MODIFIED") })
}
func (s *apiServer) remove(at string) { s.locked(func() { s.store(at, s.objects[at], "DELETED") }) }

func get[T apiObject](s *apiServer, at string) (object T) {
	s.locked(func() {
		if stored := s.objects[at]; stored != nil {
			object = stored.DeepCopyObject().(T)
		}
	})
	return object
}

func (s *apiServer) store(at string, object apiObject, event string) {
	object.SetName(path.Base(at))
	object.SetNamespace("ns")
	object.SetResourceVersion(strconv.Itoa(len(s.events) + 1))
	if object.GetUID() == "" {
		object.SetUID(types.UID("uid" + object.GetResourceVersion()))
	}
	if s.objects[at] = object; event == "DELETED" {
		delete(s.objects, at)
	}
	s.events = append(s.events, watchEvent{event, encode(object), at})
	close(s.changed)
	s.changed = make(chan struct{})
}

func encode(object runtime.Object) []byte {
	codec := scheme.Codecs.LegacyCodec(corev1.SchemeGroupVersion, coordinationv1.SchemeGroupVersion)
	return []byte(runtime.EncodeOrDie(codec, object))
}

func (s *apiServer) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	body, _ := io.ReadAll(req.Body)
	var intercept func(http.ResponseWriter, *http.Request) bool
	s.locked(func() { intercept = s.intercept })
	if intercept != nil && intercept(w, req) {
		return
	}
	w.Header().Set("Content-Type", "application/json")
	if req.URL.Query().Has("watch") {
		s.serveWatch(w, req)
		return
	}
	sent, _ := runtime.Decode(scheme.Codecs.UniversalDeserializer(), body)
	code := http.StatusOK
	s.locked(func() {
		answer, err := s.answer(req.Method, req.URL.Path, sent)
		if err != nil {
			answer, code = new(err.Status()), int(err.Status().Code)
		}
		body = encode(answer)
	})
	w.WriteHeader(code)
	_, _ = w.Write(body)
}

func (s *apiServer) answer(method, at string, sent runtime.Object) (runtime.Object, *apierrors.StatusError) {
	object, _ := sent.(apiObject)
	if method == http.MethodPost {
		at += "/" + object.GetName()
	}
	stored := s.objects[at]
	switch {
	case method == http.MethodPost && stored != nil:
		return nil, errExists
	case method == http.MethodPost, method == http.MethodPut && stored == nil && object.GetUID() == "":
		s.store(at, object, "ADDED")
		return object, nil
	case method == http.MethodPut:
		if stored == nil || object.GetResourceVersion() != "" && object.GetResourceVersion() != stored.GetResourceVersion() {
			return nil, errConflict
		}
		s.store(at, object, "MODIFIED")
		return object, nil
	case stored == nil:
		return nil, apierrors.NewNotFound(schema.GroupResource{}, at)
	case method == http.MethodDelete:
		if p := sent.(*metav1.DeleteOptions).Preconditions; p != nil && (*p.UID != stored.GetUID() || *p.ResourceVersion != stored.GetResourceVersion()) {
			return nil, errConflict
		}
		s.store(at, stored, "DELETED")
	}
	return stored, nil
}

func (s *apiServer) serveWatch(w http.ResponseWriter, req *http.Request) {
	at := req.URL.Path + "/" + strings.TrimPrefix(req.URL.Query().Get("fieldSelector"), "metadata.name=")
	var next int
	var events []watchEvent
	s.locked(func() {
		if next = len(s.events); s.objects[at] != nil {
			events = []watchEvent{{"ADDED", encode(s.objects[at]), at}}
		}
	})
	for req.Context().Err() == nil {
		var changed chan struct{}
		s.locked(func() { events, next, changed = append(events, s.events[next:]...), len(s.events), s.changed })
		for ; len(events) > 0; events = events[1:] {
			if events[0].path == at {
				_ = json.NewEncoder(w).Encode(events[0])
			}
		}
		_ = http.NewResponseController(w).Flush()
		select {
		case <-changed:
		case <-req.Context().Done():
		}
	}
}

// elector makes one that is closed when the test ends.
func (s *apiServer) elector(t *testing.T, opts Options) (*Elector, context.Context, *journal) {
	opts.Namespace, opts.Name = "ns", "operator"
	e, err := New(s.config(), opts)
	must(t, err)
	t.Cleanup(func() { _ = e.Close(context.Background()) })
	var log journal
	return e, log.into(t.Context()), &log
}

func (s *apiServer) eventMessages() (messages []string) {
	s.locked(func() {
		for _, e := range s.events {
			if event, ok := s.objects[e.path].(*corev1.Event); ok {
				messages = append(messages, fmt.Sprint(event.Reason, " ", event.InvolvedObject.Kind, " ", event.Message))
			}
		}
	})
	return messages
}
