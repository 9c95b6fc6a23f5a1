package tap

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
)

// A Group has the streams of informers that cannot each be given a context of their own. It has
// nothing to do with a lifecycle group, and its strays are watches, not goroutines.
//
// A factory runs all its informers under one context. If that is the Group's, the tap makes
// a Stream for each collection that is requested under it.
//
// Informers that something else has started do not even have that context. So the tap
// also gives a Stream to any other watch that looks like a reflector's, for as long as that
// watch is open. It only looks at such a stray, unless a Group adopts it.
type Group struct {
	ctx context.Context
	// streams is guarded by the mutex of known.
	streams map[reflectorKey]*Stream
}

// A reflectorKey is what stays the same from one request of a reflector to the next.
type reflectorKey struct {
	transport    *transport
	stop         <-chan struct{}
	collection   string
	metadataOnly bool
}

// known is global, because a factory does not lead to its client's transport.
var known = struct {
	sync.Mutex
	// groups finds a Group by its stop channel, for factories that take no context.
	groups  map[<-chan struct{}]*Group
	strays  map[*Stream]reflectorKey
	adopted map[reflectorKey]*Stream
}{groups: map[<-chan struct{}]*Group{}, strays: map[*Stream]reflectorKey{}, adopted: map[reflectorKey]*Stream{}}

type groupKey struct{}

// NewGroup returns a Group, and the context under which its informers have to run. ctx must
// have the Runner's values, and a Done channel that is used for nothing else. Call Close
// when it has ended.
func NewGroup(ctx context.Context) (*Group, context.Context) {
	g := &Group{ctx: ctx, streams: map[reflectorKey]*Stream{}}
	known.Lock()
	defer known.Unlock()
	known.groups[ctx.Done()] = g
	return g, context.WithValue(ctx, groupKey{}, g)
}

// Close lets go of the adopted reflectors, and withdraws the problems of all streams.
func (g *Group) Close() {
	known.Lock()
	defer known.Unlock()
	delete(known.groups, g.ctx.Done())
	for key, s := range g.streams {
		delete(known.adopted, key)
		s.Close()
	}
}

// Streams returns those of the Group.
func (g *Group) Streams() []*Stream {
	known.Lock()
	defer known.Unlock()
	return slices.Collect(maps.Values(g.streams))
}

// Strays returns the streams of the open watches that nobody follows.
func Strays() []*Stream {
	known.Lock()
	defer known.Unlock()
	return slices.Collect(maps.Keys(known.strays))
}

// Adopt passes the later requests of a stray's reflector to that same Stream. It reports
// false if the stray's watch has ended.
func (g *Group) Adopt(s *Stream) bool {
	known.Lock()
	defer known.Unlock()
	key, isStray := known.strays[s]
	if isStray {
		delete(known.strays, s)
		s.Attach(g.ctx)
		g.streams[key], known.adopted[key] = s, s
	}
	return isStray
}

func (t *transport) keyOf(req *http.Request) reflectorKey {
	collection := *req.URL
	collection.RawQuery = selectorsOf(req.URL).Encode()
	stop := req.Context().Done()
	if _, ok := req.Context().Deadline(); ok {
		stop = nil // a client with a timeout gives each request a context of its own
	}
	return reflectorKey{t, stop, collection.String(), collectionOf(req).MetadataOnly}
}

// streamInGroup returns the Stream for req if it comes from an informer of a Group.
func (t *transport) streamInGroup(req *http.Request) *Stream {
	known.Lock()
	defer known.Unlock()
	g, ok := req.Context().Value(groupKey{}).(*Group)
	if !ok {
		g = known.groups[req.Context().Done()]
	}
	if g != nil {
		key := t.keyOf(req)
		if g.streams[key] == nil {
			g.streams[key] = NewStream()
			g.streams[key].Attach(g.ctx)
		}
		return g.streams[key]
	}

	// The program may use an adopted reflector's context and address for requests of its
	// own. But a reflector names a version, and sends one request at a time.
	if len(known.adopted) == 0 || !req.URL.Query().Has("resourceVersion") && !isReflectorWatch(req) {
		return nil
	}
	s := known.adopted[t.keyOf(req)]
	if s != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.current != nil {
			return nil
		}
	}
	return s
}

// isReflectorWatch goes by the timeout, which a reflector always sets.
func isReflectorWatch(req *http.Request) bool {
	return strings.Contains(req.URL.RawQuery, "watch=true") && strings.Contains(req.URL.RawQuery, "timeoutSeconds=")
}

// openStray sends req once and unchanged, and lists it as a stray while its watch is open.
func (t *transport) openStray(req *http.Request) (*http.Response, error) {
	s, e := NewStream(), t.endpointOf(req)
	s.endpoint.Store(e)
	// Its first list is long past, in an epoch that never comes again.
	s.hasVersion, s.firstList = true, &Epoch{doubts: -1}
	x := s.newExchange(req, e)
	resp, err := x.send()
	if resp == nil {
		return nil, err
	}

	known.Lock()
	defer known.Unlock()
	if err == nil {
		known.strays[s] = t.keyOf(req)
		context.AfterFunc(x.ctx, func() {
			known.Lock()
			defer known.Unlock()
			delete(known.strays, s)
		})
	}
	return resp, nil
}
