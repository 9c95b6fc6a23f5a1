// Package fakeapi is an API server in memory, for the tests of the lease packages.
package fakeapi

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"path"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/drill/loopback"
	"github.com/stepdown/stepdown/lease/internal/check"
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
	server  http.Server
	conns   chan net.Conn
	closed  chan struct{}
	http2   bool
	watches atomic.Int32

	mu      sync.Mutex
	objects map[string]Object
	events  []watchEvent
	frozen  map[int]bool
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

// MaxStreams is how many requests a client can have open on one HTTP/2 connection.
const MaxStreams = 50

type connectionKey struct{}

// Start returns a running Server with no objects, which speaks HTTP/1.1.
func Start() *Server { return start(nil) }

func start(tlsConfig *tls.Config) *Server {
	s := &Server{conns: make(chan net.Conn), closed: make(chan struct{}), objects: map[string]Object{}, changed: make(chan struct{}), frozen: map[int]bool{}}
	s.server.Handler, s.server.ErrorLog = s, log.New(io.Discard, "", 0)
	accepted := 0
	s.server.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
		accepted++
		return context.WithValue(ctx, connectionKey{}, accepted)
	}
	if s.http2 = tlsConfig != nil; s.http2 {
		s.server.TLSConfig, s.server.HTTP2 = tlsConfig, &http.HTTP2Config{MaxConcurrentStreams: MaxStreams}
		go func() { _ = s.server.ServeTLS(listener{s}, "", "") }()
	} else {
		go func() { _ = s.server.Serve(listener{s}) }()
	}
	return s
}

// Run runs test with a new Server that speaks HTTP/1.1, on a fake clock.
func Run(t *testing.T, test func(*testing.T, *Server)) { run(t, nil, test) }

// RunHTTP2 is like Run, with TLS and HTTP/2.
func RunHTTP2(t *testing.T, test func(*testing.T, *Server)) {
	certificate, key, err := loopback.Certificate()
	check.NoError(t, err)
	keyPair, err := tls.X509KeyPair(certificate, key)
	check.NoError(t, err)
	// A pipe has no buffer, so sending a session ticket would block the handshake.
	run(t, &tls.Config{Certificates: []tls.Certificate{keyPair}, SessionTicketsDisabled: true}, test)
}

func run(t *testing.T, tlsConfig *tls.Config, test func(*testing.T, *Server)) {
	synctest.Test(t, func(t *testing.T) {
		s := start(tlsConfig)
		t.Cleanup(func() {
			s.Stop()
			time.Sleep(time.Minute) // let the timers of the closed connections run out
		})
		synctest.Wait()
		test(t, s)
	})
}

// ConnectionOf returns the number of the connection that req came on, counted from 1.
func ConnectionOf(req *http.Request) int {
	number, _ := req.Context().Value(connectionKey{}).(int)
	return number
}

// Freeze makes a connection act as if its API server had lost etcd. It still answers
// pings, but its requests hang and its watches deliver nothing.
func (s *Server) Freeze(connection int) { s.Locked(func() { s.frozen[connection] = true }) }

// hangIfFrozen reports whether req's connection is frozen, once req has ended.
func (s *Server) hangIfFrozen(req *http.Request) (frozen bool) {
	if s.Locked(func() { frozen = s.frozen[ConnectionOf(req)] }); frozen {
		<-req.Context().Done()
	}
	return frozen
}

// Watches counts the watches that are open.
func (s *Server) Watches() int { return int(s.watches.Load()) }

// Stop closes the Server and its connections.
func (s *Server) Stop() { _ = s.server.Close() }

// Config returns a config that reaches s, and opens no socket.
func (s *Server) Config() *rest.Config {
	cfg := &rest.Config{Host: "http://127.0.0.1:1", QPS: -1, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		s.Locked(func() { s.Dials++ })
		select {
		case s.conns <- server:
			return client, nil
		case <-s.closed:
			return nil, net.ErrClosed
		}
	}}
	if s.http2 {
		// The certificate is not valid yet on the fake clock.
		cfg.Host, cfg.Insecure = "https://127.0.0.1:1", true
	}
	return cfg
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
	codec := scheme.Codecs.LegacyCodec(corev1.SchemeGroupVersion, coordinationv1.SchemeGroupVersion, authorizationv1.SchemeGroupVersion)
	return []byte(runtime.EncodeOrDie(codec, object))
}

func (s *Server) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	body, _ := io.ReadAll(req.Body)
	var intercept func(http.ResponseWriter, *http.Request) bool
	s.Locked(func() { intercept = s.Intercept })
	if intercept != nil && intercept(w, req) || s.hangIfFrozen(req) {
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
	if review, ok := sent.(*authorizationv1.SelfSubjectAccessReview); ok {
		review.Status.Allowed = true
		return review, nil
	}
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
	s.watches.Add(1)
	defer s.watches.Add(-1)
	for req.Context().Err() == nil && !s.hangIfFrozen(req) {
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
