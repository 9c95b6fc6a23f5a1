package lease

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

type countedConn struct {
	net.Conn
	closes *atomic.Int32
}

func (c countedConn) Close() error {
	c.closes.Add(1)
	return c.Conn.Close()
}

// Behind a load balancer, each retry of a long outage can be a new socket.
func TestClosedSocketsAreForgotten(t *testing.T) {
	withAPIServer(t, func(t *testing.T, s *apiServer) {
		var closes atomic.Int32
		cfg := s.config()
		cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := s.config().Dial(ctx, network, address)
			return countedConn{conn, &closes}, err
		}
		life, hangUp := context.WithCancel(t.Context())
		conn, err := newCluster(cfg, Options{Namespace: "ns", Name: "operator"}).connect(life)
		must(t, err)
		for _, header := range []string{"close", "close", "close", "keep-alive"} {
			s.locked(func() {
				s.intercept = func(w http.ResponseWriter, _ *http.Request) bool {
					w.Header().Set("Connection", header)
					return false
				}
			})
			_, err = conn.stores[0].do(life, &request{verb: verbRead})
			must(t, err)
		}
		synctest.Wait()
		want(t, "sockets closed by the server's wish", closes.Swap(0), 3)
		hangUp()
		synctest.Wait()
		// The transport also closes a socket that it finds closed.
		want(t, "closes of the last socket", closes.Load(), 2)
	})
}
