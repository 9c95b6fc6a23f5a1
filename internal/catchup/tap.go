package catchup

import (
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
	s, _ := req.Context().Value(streamKey{}).(*stream)
	if s == nil || req.Method != http.MethodGet {
		return t.next.RoundTrip(req)
	}
	return s.roundTrip(req, newListEndpoint(req, t.next, t.servers.get(req.URL.Host)))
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
