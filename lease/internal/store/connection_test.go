package store

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/fakeapi"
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
	fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
		var closes atomic.Int32
		cfg := s.Config()
		cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := s.Config().Dial(ctx, network, address)
			return countedConn{conn, &closes}, err
		}
		lifetime, disconnect := context.WithCancel(t.Context())
		conn, err := NewCluster(cfg, Config{Namespace: "ns", LeaseName: "operator"}).Connect(lifetime)
		check.NoError(t, err)
		for _, header := range []string{"close", "close", "close", "keep-alive"} {
			s.Locked(func() {
				s.Intercept = func(w http.ResponseWriter, _ *http.Request) bool {
					w.Header().Set("Connection", header)
					return false
				}
			})
			_, err = conn.Stores[0].Do(lifetime, &election.Request{Verb: election.Read})
			check.NoError(t, err)
		}
		synctest.Wait()
		check.Equal(t, "sockets that the server asked to close", closes.Swap(0), 3)
		disconnect()
		synctest.Wait()
		// The transport also closes a socket that it finds closed.
		check.Equal(t, "closes of the last socket", closes.Load(), 2)
	})
}
