package catchup

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr/funcr"
	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	corev1informers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/tap"
)

func TestMain(m *testing.M) {
	// One of these handlers paces errors by the real time, which is years ahead of the fake clock.
	utilruntime.ErrorHandlers = nil
	goleak.VerifyTestMain(m)
}

// An apiServer serves one collection of ConfigMaps, at any path. It is an
// http.RoundTripper, so that it works on a fake clock.
type apiServer struct {
	client kubernetes.Interface

	mu      sync.Mutex
	changed chan struct{}
	version int
	objects map[string]*corev1.ConfigMap
	history []event
	// While lagging is set, watches deliver only the first visible events, and
	// the reflector's lists deliver nothing.
	lagging bool
	visible int
	// epoch silences the watches that were opened in an earlier one.
	epoch int
	conn  *fakeConn
	// cacheVersion, if set, is the version of lists that accept any version.
	cacheVersion int
	// intercept may answer a request in the server's place.
	intercept roundTripper
	requests  []*http.Request
}

type event struct {
	Type   watch.EventType   `json:"type"`
	Object *corev1.ConfigMap `json:"object"`
}

// A fakeConn carries every request until it is closed.
type fakeConn struct {
	net.Conn
	open  context.Context
	close context.CancelFunc
	// A frozen connection answers nothing.
	frozen bool
}

func (c *fakeConn) Close() error {
	defer c.close()
	return c.open.Err()
}

func newAPIServer(names ...string) *apiServer {
	s := &apiServer{objects: map[string]*corev1.ConfigMap{}, changed: make(chan struct{}), version: 1}
	s.client = kubernetes.NewForConfigOrDie(tap.Config(s.config()))
	for _, name := range names {
		s.put(name)
	}
	return s
}

func (s *apiServer) config() *rest.Config {
	return &rest.Config{Host: "http://127.0.0.1", QPS: -1, Transport: s}
}

// change runs f under the lock, and wakes the watches.
func (s *apiServer) change(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
	close(s.changed)
	s.changed = make(chan struct{})
}

func (s *apiServer) stamp(name string) *corev1.ConfigMap {
	return &corev1.ConfigMap{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, ResourceVersion: strconv.Itoa(s.version)},
	}
}

func (s *apiServer) put(name string) {
	s.change(func() {
		s.version++
		s.objects[name] = s.stamp(name)
		s.history = append(s.history, event{watch.Modified, s.objects[name]})
	})
}

func (s *apiServer) remove(name string) {
	s.change(func() {
		s.version++
		delete(s.objects, name)
		s.history = append(s.history, event{watch.Deleted, s.stamp(name)})
	})
}

func (s *apiServer) bookmark() {
	s.change(func() { s.history = append(s.history, event{watch.Bookmark, s.stamp("")}) })
}

// writeElsewhere moves the version on with no event.
func (s *apiServer) writeElsewhere() { s.change(func() { s.version++ }) }

func (s *apiServer) lag() { s.change(func() { s.lagging, s.visible = true, len(s.history) }) }

// deliver lets one more event through a lag, and ends the lag after the last. It
// reports whether more are held.
func (s *apiServer) deliver() (more bool) {
	s.change(func() { s.visible++; s.lagging = s.visible < len(s.history); more = s.lagging })
	return more
}

// lose makes changes whose events no watch ever gets.
func (s *apiServer) lose(changes func(*apiServer)) {
	s.lag()
	changes(s)
	s.change(func() { s.history, s.lagging = s.history[:s.visible], false })
}

func (s *apiServer) silenceOpenWatches() { s.change(func() { s.epoch++ }) }
func (s *apiServer) freezeConnection()   { s.change(func() { s.conn.frozen = true }) }
func (s *apiServer) cutConnection()      { s.change(func() { s.conn.close() }) }

// backUp returns a function that restores the present state, and breaks the
// connection as the restart of the server would.
func (s *apiServer) backUp() (restore func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	version, objects, history := s.version, maps.Clone(s.objects), slices.Clone(s.history)
	return func() {
		s.change(func() { s.version, s.objects, s.history = version, objects, history; s.conn.close() })
	}
}

func (s *apiServer) interceptWith(f roundTripper) {
	s.change(func() { s.intercept = f })
}

// takeRequests returns the requests since the last call.
func (s *apiServer) takeRequests() (requests []*http.Request) {
	s.change(func() { requests, s.requests = s.requests, nil })
	return requests
}

func (s *apiServer) RoundTrip(req *http.Request) (*http.Response, error) {
	s.mu.Lock()
	if s.conn == nil || s.conn.open.Err() != nil {
		s.conn = &fakeConn{}
		s.conn.open, s.conn.close = context.WithCancel(context.Background())
	}
	conn, frozen, intercept := s.conn, s.conn.frozen, s.intercept
	s.requests = append(s.requests, req)
	s.mu.Unlock()
	if trace := httptrace.ContextClientTrace(req.Context()); trace != nil && trace.GotConn != nil {
		trace.GotConn(httptrace.GotConnInfo{Conn: conn})
	}

	if intercept != nil {
		if resp, err := intercept(req); resp != nil || err != nil {
			return resp, err
		}
	}
	switch query := req.URL.Query(); {
	case query.Has("watch"):
		return s.watch(req, conn), nil
	case frozen:
		select {
		case <-req.Context().Done():
			return nil, req.Context().Err()
		case <-conn.open.Done():
			return nil, net.ErrClosed
		}
	}
	for isRelist(req) {
		s.mu.Lock()
		lagging, changed := s.lagging, s.changed
		s.mu.Unlock()
		if !lagging {
			break
		}
		select {
		case <-changed:
		case <-req.Context().Done():
			return nil, req.Context().Err()
		}
	}
	return s.list(req), nil
}

func (s *apiServer) list(req *http.Request) *http.Response {
	s.mu.Lock()
	defer s.mu.Unlock()
	query, names := req.URL.Query(), slices.Sorted(maps.Keys(s.objects))
	list := corev1.ConfigMapList{ListMeta: metav1.ListMeta{ResourceVersion: strconv.Itoa(s.version)}}
	first, _ := strconv.Atoi(query.Get("continue"))
	names = names[first:]
	if limit, _ := strconv.Atoi(query.Get("limit")); query.Get("resourceVersion") == "0" && s.cacheVersion != 0 {
		list.ResourceVersion = strconv.Itoa(s.cacheVersion)
	} else if limit > 0 && limit < len(names) {
		names, list.Continue = names[:limit], strconv.Itoa(first+limit)
	}
	for _, name := range names {
		list.Items = append(list.Items, *s.objects[name])
	}
	body, _ := json.Marshal(list)
	return respond(http.StatusOK, io.NopCloser(bytes.NewReader(body)))
}

func isStreamingList(req *http.Request) bool { return req.URL.Query().Has("sendInitialEvents") }

// isOurs tells the tap's own requests from the reflector's.
func isOurs(req *http.Request) bool { return strings.HasSuffix(req.UserAgent(), "/catch-up") }

func isRelist(req *http.Request) bool { return !isOurs(req) && !req.URL.Query().Has("watch") }

func (s *apiServer) watch(req *http.Request, conn *fakeConn) *http.Response {
	s.mu.Lock()
	defer s.mu.Unlock()
	since, _ := strconv.Atoi(req.URL.Query().Get("resourceVersion"))
	mustList, epoch, next := isStreamingList(req), s.epoch, 0

	due := func() (events []event, changed <-chan struct{}) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if conn.frozen || conn.open.Err() != nil || epoch != s.epoch || mustList && s.lagging {
			return nil, s.changed
		}
		if mustList {
			for _, object := range s.objects {
				events = append(events, event{watch.Added, object})
			}
			end := s.stamp("")
			end.Annotations = map[string]string{metav1.InitialEventsAnnotationKey: "true"}
			events, mustList, since = append(events, event{watch.Bookmark, end}), false, s.version
		}
		for ; next < len(s.history) && (!s.lagging || next < s.visible); next++ {
			if version, _ := strconv.Atoi(s.history[next].Object.ResourceVersion); version > since {
				events = append(events, s.history[next])
			}
		}
		return events, s.changed
	}

	body, writer := io.Pipe()
	go func() {
		for {
			events, changed := due()
			for _, e := range events {
				_ = json.NewEncoder(writer).Encode(e)
			}
			select {
			case <-changed:
			case <-req.Context().Done():
				writer.CloseWithError(req.Context().Err())
				return
			case <-conn.open.Done():
				writer.CloseWithError(net.ErrClosed)
				return
			}
		}
	}()
	return respond(http.StatusOK, body)
}

func respond(code int, body io.ReadCloser) *http.Response {
	return &http.Response{StatusCode: code, Header: http.Header{"Content-Type": {"application/json"}}, Body: body}
}

// answering is an intercept that gives every request this plain answer.
func answering(code int) roundTripper {
	return func(*http.Request) (*http.Response, error) { return respond(code, http.NoBody), nil }
}

// withStatus is an intercept that answers with a Status.
func withStatus(code int32, message string) roundTripper {
	return func(*http.Request) (*http.Response, error) {
		body, _ := json.Marshal(metav1.Status{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}, Status: metav1.StatusFailure, Code: code, Message: message})
		return respond(int(code), io.NopCloser(bytes.NewReader(body))), nil
	}
}

func hanging(req *http.Request) (*http.Response, error) {
	<-req.Context().Done()
	return nil, req.Context().Err()
}

// only applies intercept to the requests whose URL contains text.
func only(text string, intercept roundTripper) roundTripper {
	return func(req *http.Request) (*http.Response, error) {
		if !strings.Contains(req.URL.String(), text) {
			return nil, nil
		}
		return intercept(req)
	}
}

func (s *apiServer) informer() cache.SharedIndexInformer { return s.informerIn("shop") }

func (s *apiServer) informerIn(namespace string) cache.SharedIndexInformer {
	return corev1informers.NewFilteredConfigMapInformer(s.client, namespace, 0, nil, func(o *metav1.ListOptions) { o.LabelSelector = "tier=web" })
}

// wantCurrent fails unless the informer's store equals the server's collection.
func (s *apiServer) wantCurrent(t *testing.T, informer *Informer) {
	t.Helper()
	got, want := map[string]string{}, map[string]string{}
	for _, item := range informer.GetStore().List() {
		got[item.(*corev1.ConfigMap).Name] = versionOf(item)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, object := range s.objects {
		want[name] = object.ResourceVersion
	}
	if !maps.Equal(got, want) {
		t.Errorf("the store has %d objects and the server %d, and they differ: %.200v and %.200v", len(got), len(want), got, want)
	}
}

// A process is what informers get from a runner.
type process struct {
	t        *testing.T
	ctx      context.Context
	problems scope.CacheProblems
	term     atomic.Int32

	mu  sync.Mutex
	log []string
}

func inProcess(t *testing.T, test func(*testing.T, *process)) {
	synctest.Test(t, func(t *testing.T) {
		p := &process{t: t}
		p.ctx = klog.NewContext(scope.With(t.Context(), electedRunner{process: p}), funcr.New(func(_, line string) {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.log = append(p.log, line)
		}, funcr.Options{}))
		test(t, p)
	})
}

// win begins a term. Before the first, each call of All makes a proof of its own.
func (p *process) win() { p.term.Add(1) }

func (p *process) logged(text string) (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, line := range p.log {
		if strings.Contains(line, text) {
			n++
		}
	}
	return n
}

// start follows informer and runs it until the test ends.
func (p *process) start(informer cache.SharedIndexInformer) *Informer {
	p.t.Helper()
	followed := Wrap(informer)
	_ = followed.SetWatchErrorHandlerWithContext(func(context.Context, *cache.Reflector, error) {})
	var running sync.WaitGroup
	running.Go(func() { followed.RunWithContext(p.ctx) })
	p.t.Cleanup(running.Wait)
	return followed
}

// run is start, and waits until the informer's watch is no longer new.
func (p *process) run(informer cache.SharedIndexInformer) *Informer {
	followed := p.start(informer)
	time.Sleep(2 * time.Second)
	return followed
}

// within runs f, and fails unless it succeeds in at most limit on the fake clock.
func (p *process) within(limit time.Duration, f func(context.Context) error) {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.ctx, limit+time.Microsecond)
	defer cancel()
	if err := f(ctx); err != nil {
		p.t.Fatalf("not done within %v: %v", limit, err)
	}
}

func (p *process) catchUpWithin(limit time.Duration, informers ...*Informer) {
	p.t.Helper()
	p.within(limit, func(ctx context.Context) error { return All(ctx, informers) })
}

func (p *process) startCatchUp(informers ...*Informer) <-chan error {
	result := make(chan error, 1)
	go func() { result <- All(p.ctx, informers) }()
	return result
}

func wantWaiting(t *testing.T, result <-chan error, d time.Duration) {
	t.Helper()
	select {
	case err := <-result:
		t.Fatalf("it returned %v with the cache still behind", err)
	case <-time.After(d):
	}
}

func wantDone(t *testing.T, result <-chan error) {
	t.Helper()
	select {
	case err := <-result:
		if err != nil {
			t.Fatal(err)
		}
	case <-time.After(2 * time.Second):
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

func queries(requests []*http.Request) (list []string) {
	for _, req := range requests {
		query := req.URL.Query()
		query.Del("labelSelector")
		query.Del("fieldSelector")
		list = append(list, query.Encode())
	}
	return list
}

type electedRunner struct {
	scope.NoRunner
	process *process
}

func (electedRunner) HasElection() bool                     { return true }
func (r electedRunner) CacheProblems() *scope.CacheProblems { return &r.process.problems }
func (r electedRunner) TermNumber() int                     { return int(r.process.term.Load()) }

// when applies intercept to the requests that match.
func when(matches func(*http.Request) bool, intercept roundTripper) roundTripper {
	return func(req *http.Request) (*http.Response, error) {
		if !matches(req) {
			return nil, nil
		}
		return intercept(req)
	}
}

// informerOf gets ConfigMaps from the path of another resource.
func (s *apiServer) informerOf(resource string) cache.SharedIndexInformer {
	return cache.NewSharedIndexInformer(cache.NewListWatchFromClient(s.client.CoreV1().RESTClient(), resource, "shop", fields.Everything()), &corev1.ConfigMap{}, 0, nil)
}
