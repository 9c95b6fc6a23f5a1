package catchup

import (
	"context"
	"net/http"
	"sync"

	"k8s.io/client-go/rest"
)

// Tap returns a copy of cfg that passes the requests of each [Informer] through
// that informer's stream. It leaves all other requests alone.
func Tap(cfg *rest.Config) *rest.Config {
	// Every client that is made from cfg, or from a copy, shares these.
	servers := &servers{byHost: map[string]*server{}}
	cfg = rest.CopyConfig(cfg)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return &tap{next, servers} })
	return cfg
}

type tap struct {
	next    http.RoundTripper
	servers *servers
}

// streamKey marks the context of an informer's requests.
type streamKey struct{}

// WrappedRoundTripper lets client-go reach the transport to close connections.
func (t *tap) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t *tap) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Method != http.MethodGet {
		writes := &t.servers.get(req.URL.Host).writes
		writes.Add(1)
		defer writes.Add(-1)
		return t.next.RoundTrip(req)
	}
	s, isMarked := req.Context().Value(streamKey{}).(*stream)
	if isMarked && s == nil {
		return t.next.RoundTrip(req)
	}
	if s == nil {
		s = streamOfFactory(req)
	}
	if s == nil {
		s = adoptedStream(t, req)
	}
	switch {
	case s != nil:
		return s.roundTrip(req, t.endpointOf(req))
	case isReflectorWatch(req):
		return noteWatch(t, req)
	}
	return t.next.RoundTrip(req)
}

func (t *tap) endpointOf(req *http.Request) *listEndpoint {
	return &listEndpoint{
		server: t.servers.get(req.URL.Host), transport: t.next, timeout: answerTimeout,
		header: req.Header.Clone(), url: *req.URL, selectors: selectorsOf(req.URL),
	}
}

// passThrough marks a request that a tap has dealt with, in case there is another
// tap below it.
func passThrough(ctx context.Context) context.Context {
	return context.WithValue(ctx, streamKey{}, (*stream)(nil))
}

type servers struct {
	mu     sync.Mutex
	byHost map[string]*server
}

func (s *servers) get(host string) *server {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byHost[host] == nil {
		s.byHost[host] = newServer()
	}
	return s.byHost[host]
}
