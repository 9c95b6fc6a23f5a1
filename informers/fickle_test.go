package informers_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
)

// A fickleServer serves one collection of ConfigMaps. It never lies, but wherever the
// API allows more than one answer, it draws lots. It is an http.RoundTripper, so that
// it works on a fake clock.
type fickleServer struct {
	// streams is whether the server has streaming lists.
	streams bool

	mu   sync.Mutex
	dice *rand.Rand
	// states holds the collection as it was at each version.
	states []map[string]*corev1.ConfigMap
	// events holds the event of each version, or nil for a write to another collection.
	events []*event
	// While there is trouble, it is the answer to each request that troubles returns true for.
	trouble  int
	troubles func(url.Values) bool
	// calm ends the faults that come by chance.
	calm       bool
	transcript []string
}

type event struct {
	Type   watch.EventType   `json:"type"`
	Object *corev1.ConfigMap `json:"object"`
}

// refusedConnection stands for the trouble of a server that is not there.
const refusedConnection = -1

func newFickleServer(seed uint64) *fickleServer {
	dice := rand.New(rand.NewPCG(seed, 1))
	return &fickleServer{streams: dice.IntN(2) == 0, dice: dice, states: []map[string]*corev1.ConfigMap{{}, {}}, events: []*event{nil, nil}}
}

func (s *fickleServer) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// The caller of each of the next four methods holds the lock.

func (s *fickleServer) version() int { return len(s.states) - 1 }

func (s *fickleServer) oneIn(n int) bool { return !s.calm && s.dice.IntN(n) == 0 }

func (s *fickleServer) note(format string, args ...any) {
	s.transcript = append(s.transcript, time.Now().Format("04:05.000 ")+fmt.Sprintf(format, args...))
}

// servedVersion is the version of a list. Only one that names no version is consistent.
func (s *fickleServer) servedVersion(query url.Values) int {
	oldest, err := strconv.Atoi(query.Get("resourceVersion"))
	if err != nil {
		return s.version()
	}
	oldest = max(oldest, 1)
	return oldest + s.dice.IntN(s.version()-oldest+1)
}

func configMap(name string, version int) *corev1.ConfigMap {
	return &corev1.ConfigMap{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
		ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: strconv.Itoa(version)},
	}
}

// write creates, changes or deletes an object, or writes to some other collection.
func (s *fickleServer) write() {
	s.mu.Lock()
	defer s.mu.Unlock()
	state, name := maps.Clone(s.states[s.version()]), fmt.Sprint("object-", s.dice.IntN(12))
	e := &event{Object: configMap(name, s.version()+1)}
	switch old, lot := state[name], s.dice.IntN(4); {
	case lot == 0:
		e = nil
	case old == nil:
		e.Type, e.Object.UID, state[name] = watch.Added, types.UID(e.Object.ResourceVersion), e.Object
	case lot == 1:
		e.Type = watch.Deleted
		delete(state, name)
	default:
		e.Type, e.Object.UID, state[name] = watch.Modified, old.UID, e.Object
	}
	s.states, s.events = append(s.states, state), append(s.events, e)
	if e != nil {
		s.note("%s %s at %d", e.Type, name, s.version())
	}
}

// apply adds or deletes the named object.
func (s *fickleServer) apply(change watch.EventType, name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	state, e := maps.Clone(s.states[s.version()]), &event{change, configMap(name, s.version()+1)}
	if state[name] = e.Object; change == watch.Deleted {
		delete(state, name)
	}
	s.states, s.events = append(s.states, state), append(s.events, e)
}

// changeWeather begins or ends a period in which lists, watches or both fail.
func (s *fickleServer) changeWeather() {
	s.mu.Lock()
	defer s.mu.Unlock()
	troubles := []int{0, 0, 0, 0, 0, 403, 404, 429, 500, 503, refusedConnection}
	lists, watches := s.dice.IntN(4) > 0, s.dice.IntN(4) > 0
	s.trouble = troubles[s.dice.IntN(len(troubles))]
	s.troubles = func(query url.Values) bool { return query.Has("watch") && watches || !query.Has("watch") && lists }
	s.note("the trouble is %d, for lists %v and for watches %v", s.trouble, lists, watches)
}

func (s *fickleServer) RoundTrip(req *http.Request) (*http.Response, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	query, code := req.URL.Query(), http.StatusOK
	since, _ := strconv.Atoi(query.Get("resourceVersion"))
	switch {
	case s.trouble != 0 && s.troubles(query):
		code = s.trouble
	case s.oneIn(15):
		code = []int{429, 500, 502, 503, 504}[s.dice.IntN(5)]
	case query.Has("continue") && s.oneIn(4), since > 0 && s.oneIn(6):
		code = http.StatusGone
	case query.Has("sendInitialEvents") && !s.streams:
		code = http.StatusUnprocessableEntity
	}
	s.note("%d for %s", code, req.URL.RawQuery)

	switch {
	case code == refusedConnection:
		return nil, syscall.ECONNREFUSED
	case code != http.StatusOK:
		status := metav1.Status{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}, Status: metav1.StatusFailure, Code: int32(code)}
		if code == http.StatusGone {
			status.Reason = metav1.StatusReasonExpired
		}
		return respond(code, encode(status)), nil
	case query.Has("watch"):
		body, writer := io.Pipe()
		context.AfterFunc(req.Context(), func() { writer.CloseWithError(req.Context().Err()) })
		go func() { writer.CloseWithError(s.watch(req.Context(), query, json.NewEncoder(writer))) }()
		return respond(code, body), nil
	}
	return respond(code, encode(s.list(query))), nil
}

// list may return fewer objects than the limit, or ignore the limit, as a server may.
func (s *fickleServer) list(query url.Values) corev1.ConfigMapList {
	version, first := s.servedVersion(query), 0
	_, _ = fmt.Sscanf(query.Get("continue"), "%d/%d", &version, &first)
	list := corev1.ConfigMapList{ListMeta: metav1.ListMeta{ResourceVersion: strconv.Itoa(version)}}
	names := slices.Sorted(maps.Keys(s.states[version]))[first:]
	if strings.Contains(query.Get("fieldSelector"), "metadata.name=") {
		names = nil
	}
	if limit, _ := strconv.Atoi(query.Get("limit")); limit > 0 && s.dice.IntN(4) > 0 {
		if size := min(limit, 1+s.dice.IntN(6)); size < len(names) {
			names, list.Continue = names[:size], fmt.Sprintf("%d/%d", version, first+size)
		}
	}
	for _, name := range names {
		list.Items = append(list.Items, *s.states[version][name])
	}
	return list
}

// watch delivers every event in order, but at a pace of its own, until it ends or is cut.
func (s *fickleServer) watch(ctx context.Context, query url.Values, out *json.Encoder) error {
	sent, _ := strconv.Atoi(query.Get("resourceVersion"))
	var due []event
	var pause time.Duration
	s.locked(func() {
		if pause = 50 * time.Millisecond; s.oneIn(2) {
			pause = time.Duration(1+s.dice.IntN(20)) * time.Second
		}
		if !query.Has("sendInitialEvents") {
			return
		}
		sent = s.servedVersion(query)
		for _, name := range slices.Sorted(maps.Keys(s.states[sent])) {
			due = append(due, event{watch.Added, s.states[sent][name]})
		}
		end := configMap("", sent)
		end.Annotations = map[string]string{metav1.InitialEventsAnnotationKey: "true"}
		if due = append(due, event{watch.Bookmark, end}); s.oneIn(6) {
			due, pause = due[:s.dice.IntN(len(due))], 0
		}
	})

	for {
		for _, e := range due {
			if err := out.Encode(e); err != nil {
				return err
			}
		}
		if pause == 0 {
			return io.ErrUnexpectedEOF
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return ctx.Err()
		}

		var end error
		s.locked(func() {
			due = nil
			if s.trouble != 0 && s.troubles(query) && s.oneIn(10) || s.oneIn(200) {
				end = []error{io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET}[s.dice.IntN(3)]
				return
			}
			for upTo := sent + s.dice.IntN(s.version()-sent+1); sent < upTo; {
				if sent++; s.events[sent] != nil {
					due = append(due, *s.events[sent])
				}
			}
			if s.dice.IntN(100) == 0 {
				due = append(due, event{watch.Bookmark, configMap("", sent)})
			}
		})
		if end != nil {
			return end
		}
	}
}

func encode[T metav1.Status | corev1.ConfigMapList](value T) io.ReadCloser {
	body, _ := json.Marshal(value)
	return io.NopCloser(bytes.NewReader(body))
}

func respond(code int, body io.ReadCloser) *http.Response {
	return &http.Response{StatusCode: code, Header: http.Header{"Content-Type": {"application/json"}}, Body: body}
}
