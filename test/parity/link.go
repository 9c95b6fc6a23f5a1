package parity

import (
	"context"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stepdown/stepdown/internal/drill/loopback"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/test/harness"
)

// A link relays a replica's connections to its proxy, with the system's ordinary buffers.
type link struct {
	// carried counts the bytes of both directions, TLS included.
	carried atomic.Int64
	// bytesPerSecond limits each direction of each connection, unless it is zero.
	bytesPerSecond atomic.Int64
}

// startOver starts a replica whose connections all pass through l.
func (tr *trial) startOver(l *link, name string) *harness.Actor {
	listener, err := loopback.Listen()
	tr.Must(err)
	r := tr.Add(name)
	target := strings.TrimPrefix(r.Spec.Config.Host, "https://")
	r.Spec.Config.Host = "https://" + listener.Addr().String()

	// The link outlasts the test's context, so that the replica can still stop in order.
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	tr.t.Cleanup(func() { _ = listener.Close(); cancel(); running.Wait() })
	running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { l.relay(ctx, client, target) })
		}
	})
	return r.Start()
}

// relay ends both directions when either ends.
func (l *link) relay(ctx context.Context, client net.Conn, target string) {
	defer client.Close()
	server, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	var copying sync.WaitGroup
	copying.Go(func() { l.carry(ctx, client, server); cancel() })
	copying.Go(func() { l.carry(ctx, server, client); cancel() })
	<-ctx.Done()
	_, _ = client.Close(), server.Close()
	copying.Wait()
}

func (l *link) carry(ctx context.Context, to io.Writer, from io.Reader) {
	for buffer := make([]byte, 16<<10); ; {
		n, readErr := from.Read(buffer)
		l.carried.Add(int64(n))
		if _, err := to.Write(buffer[:n]); err != nil || readErr != nil {
			return
		}
		if rate := l.bytesPerSecond.Load(); rate > 0 {
			sleep.For(ctx, time.Duration(n)*time.Second/time.Duration(rate))
		}
	}
}
