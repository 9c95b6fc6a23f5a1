// Package fakeapi is an API server in memory, for the tests of the lease packages.
package fakeapi

import (
	"context"
	"encoding/json"
	"errors"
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

// An Object is anything that a Server can store.
type Object interface {
	metav1.Object
	runtime.Object
}

// A Server speaks enough of the protocol for client-go to get, create, update, delete
// and watch single objects. Clients reach it through pipes, so it works on the fake
// clock of testing/synctest.
type Server struct {
	server http.Server
	conns  chan net.Conn
	closed chan struct{}

	mu      sync.Mutex
	objects map[string]Object
	events  []watchEvent
	changed chan struct{}

	// Use Locked to access the fields below while clients are running.

	// Dials counts the connections that clients have opened.
	Dials int
	// Intercept, if set, sees each request first, and reports whether it answered it.
	Intercept func(http.ResponseWriter, *http.Request) bool
}

type watchEvent struct {
	Type   string          `json:"type"`
	Object json.RawMessage `json:"object"`
	path   string
}

// Start returns a running Server with no objects.
func Start() *Server {
	s := &Server{conns: make(chan net.Conn), closed: make(chan struct{}), objects: map[string]Object{}, changed: make(chan struct{})}
	s.server.Handler = s
	go func() { _ = s.server.Serve(listener{s}) }()
	return s
}

// Run runs test with a new Server, on a fake clock.
func Run(t *testing.T, test func(*testing.T, *Server)) {
	synctest.Test(t, func(t *testing.T) {
		s := Start()
		t.Cleanup(s.Stop)
		synctest.Wait()
		test(t, s)
	})
}

// Stop closes the Server and its connections.
func (s *Server) Stop() { _ = s.server.Close() }

// Config returns a config that reaches s, and opens no socket.
func (s *Server) Config() *rest.Config {
	return &rest.Config{Host: "http://127.0.0.1:1", Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		s.Locked(func() { s.Dials++ })
		select {
		case s.conns <- server:
			return client, nil
		case <-s.closed:
			return nil, net.ErrClosed
		}
	}}
}

// A listener accepts the pipes that clients dial.
type listener struct{ *Server }

func (s listener) Accept() (net.Conn, error) {
	select {
	case conn := <-s.conns:
		return conn, nil
	case <-s.closed:
		return nil, net.ErrClosed
	}
}

func (s listener) Close() error   { close(s.closed); return nil }
func (s listener) Addr() net.Addr { return &net.TCPAddr{} }

// Locked runs f with the Server's mutex held.
func (s *Server) Locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// Put stores object at a URL path.
func (s *Server) Put(at string, object Object) {
	s.Locked(func() { s.store(at, object, "MODIFIED") })
}

// Remove deletes the object at a URL path.
func (s *Server) Remove(at string) { s.Locked(func() { s.store(at, s.objects[at], "DELETED") }) }

// Changes counts all the creates, updates and deletes so far.
func (s *Server) Changes() (n int) {
	s.Locked(func() { n = len(s.events) })
	return n
}

// Get returns a copy of the object at a URL path, or nil.
func Get[T Object](s *Server, at string) (object T) {
	s.Locked(func() {
		if stored := s.objects[at]; stored != nil {
			object = stored.DeepCopyObject().(T)
		}
	})
	return object
}

func (s *Server) store(at string, object Object, event string) {
	object.SetName(path.Base(at))
	object.SetNamespace("ns")
	object.SetResourceVersion(strconv.Itoa(len(s.events) + 1))
	if object.GetUID() == "" {
		object.SetUID(types.UID("uid" + object.GetResourceVersion()))
	}
	if s.objects[at] = object; event == "DELETED" {
		delete(s.objects, at)
	}
	s.events = append(s.events, watchEvent{event, Encode(object), at})
	close(s.changed)
	s.changed = make(chan struct{})
}

func conflict(at string) *apierrors.StatusError {
	return apierrors.NewConflict(schema.GroupResource{}, at, errors.New("modified"))
}

// Encode returns object as JSON.
func Encode(object runtime.Object) []byte {
	codec := scheme.Codecs.LegacyCodec(corev1.SchemeGroupVersion, coordinationv1.SchemeGroupVersion)
	return []byte(runtime.EncodeOrDie(codec, object))
}

func (s *Server) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	body, _ := io.ReadAll(req.Body)
	var intercept func(http.ResponseWriter, *http.Request) bool
	s.Locked(func() { intercept = s.Intercept })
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
	s.Locked(func() {
		answer, err := s.answer(req.Method, req.URL.Path, sent)
		if err != nil {
			answer, code = new(err.Status()), int(err.Status().Code)
		}
		body = Encode(answer)
	})
	w.WriteHeader(code)
	_, _ = w.Write(body)
}

func (s *Server) answer(method, at string, sent runtime.Object) (runtime.Object, *apierrors.StatusError) {
	object, _ := sent.(Object)
	if method == http.MethodPost {
		at += "/" + object.GetName()
	}
	stored := s.objects[at]
	switch {
	case method == http.MethodPost && stored != nil:
		return nil, apierrors.NewAlreadyExists(schema.GroupResource{}, at)
	case method == http.MethodPost, method == http.MethodPut && stored == nil && object.GetUID() == "":
		s.store(at, object, "ADDED")
		return object, nil
	case method == http.MethodPut:
		if stored == nil || object.GetResourceVersion() != "" && object.GetResourceVersion() != stored.GetResourceVersion() {
			return nil, conflict(at)
		}
		s.store(at, object, "MODIFIED")
		return object, nil
	case stored == nil:
		return nil, apierrors.NewNotFound(schema.GroupResource{}, at)
	case method == http.MethodDelete:
		if p := sent.(*metav1.DeleteOptions).Preconditions; p != nil && (*p.UID != stored.GetUID() || *p.ResourceVersion != stored.GetResourceVersion()) {
			return nil, conflict(at)
		}
		s.store(at, stored, "DELETED")
	}
	return stored, nil
}

func (s *Server) serveWatch(w http.ResponseWriter, req *http.Request) {
	at := req.URL.Path + "/" + strings.TrimPrefix(req.URL.Query().Get("fieldSelector"), "metadata.name=")
	var next int
	var events []watchEvent
	s.Locked(func() {
		if next = len(s.events); s.objects[at] != nil {
			events = []watchEvent{{"ADDED", Encode(s.objects[at]), at}}
		}
	})
	for req.Context().Err() == nil {
		var changed chan struct{}
		s.Locked(func() { events, next, changed = append(events, s.events[next:]...), len(s.events), s.changed })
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

// EventMessages lists the Events that have been created, oldest first.
func (s *Server) EventMessages() (messages []string) {
	s.Locked(func() {
		for _, e := range s.events {
			if event, ok := s.objects[e.path].(*corev1.Event); ok {
				messages = append(messages, fmt.Sprint(event.Reason, " ", event.InvolvedObject.Kind, " ", event.Message))
			}
		}
	})
	return messages
}
