// Package loopback has what a server on 127.0.0.1 needs: a certificate, a port
// that can be given up and bound again, and a relay to stand in front of it.
package loopback

import (
	"fmt"
	"math/rand/v2"
	"net"
	"sync/atomic"
)

// The range lies below the ephemeral ports of Linux and macOS, so the kernel
// gives none of it to an outgoing connection while a server is away.
const first, count = 10000, 22000

var (
	offset = rand.Uint32N(count)
	tried  atomic.Uint32
)

// Listen listens on a free port of 127.0.0.1.
func Listen() (net.Listener, error) {
	var err error
	for range 100 {
		var l net.Listener
		port := first + (offset+tried.Add(1))%count
		if l, err = net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port)); err == nil {
			return l, nil
		}
	}
	return nil, fmt.Errorf("finding a free loopback port: %w", err)
}

// FreeAddress returns an address of 127.0.0.1 for another process to listen on.
func FreeAddress() (*net.TCPAddr, error) {
	l, err := Listen()
	if err != nil {
		return nil, err
	}
	return l.Addr().(*net.TCPAddr), l.Close()
}
