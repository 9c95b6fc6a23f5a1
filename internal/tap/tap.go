package tap

import (
	"context"
	"net/http"
	"sync"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/conn"
)

// Config returns a copy of cfg that passes the requests of each followed informer
// through that informer's [Stream]. It leaves all other requests alone.
func Config(cfg *rest.Config) *rest.Config {
	// Every client that is made from cfg, or from a copy, shares these.
	servers := &servers{byHost: map[string]*server{}}
	cfg = rest.CopyConfig(cfg)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return &transport{conn.Track(next), servers} })
	return cfg
}

type transport struct {
	next    http.RoundTripper
	servers *servers
}

// streamKey marks the context of an informer's requests with its Stream.
type streamKey struct{}

// passThrough marks a request that a tap has dealt with, in case there is another tap
// below it.
func passThrough(ctx context.Context) context.Context {
	return context.WithValue(ctx, streamKey{}, (*Stream)(nil))
}

// WrappedRoundTripper lets client-go reach the transport to close idle connections.
func (t *transport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	s, isMarked := req.Context().Value(streamKey{}).(*Stream)
	if req.Method != http.MethodGet || isMarked && s == nil {
		return t.next.RoundTrip(req)
	}
	if s == nil {
		s = t.streamInGroup(req)
	}
	switch {
	case s != nil:
		return s.roundTrip(req, t.endpointOf(req))
	case isReflectorWatch(req):
		return t.openStray(req)
	}
	return t.next.RoundTrip(req)
}

func (t *transport) endpointOf(req *http.Request) *endpoint {
	return &endpoint{
		Collection: collectionOf(req), server: t.servers.get(req.URL.Host), transport: t.next,
		header: req.Header.Clone(), url: *req.URL,
	}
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
