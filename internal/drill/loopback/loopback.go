// Package loopback has what a server on 127.0.0.1 needs: a certificate, a port
// that can be given up and bound again, and a relay to stand in front of it.
package loopback

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
)

// The range lies below the ephemeral ports of Linux and macOS, so the kernel
// gives none of it to an outgoing connection while a server is away.
const first, count = 10000, 22000

// claims has a UDP socket for each port that has been handed out, until the process ends.
// So no process that uses this package takes a port whose server has yet to start, or is away.
var claims sync.Map

// Listen listens on a free port of 127.0.0.1.
func Listen() (net.Listener, error) {
	var err error
	for range 100 {
		var l net.Listener
		if l, err = claim(fmt.Sprintf("127.0.0.1:%d", first+rand.N(count))); err == nil {
			return l, nil
		}
	}
	return nil, fmt.Errorf("finding a free loopback port: %w", err)
}

func claim(address string) (net.Listener, error) {
	socket, err := net.ListenPacket("udp", address)
	if err != nil {
		return nil, err
	}
	l, err := net.Listen("tcp", address)
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	claims.Store(address, socket)
	return l, nil
}

// FreeAddress returns an address of 127.0.0.1 for another process to listen on.
func FreeAddress() (*net.TCPAddr, error) {
	l, err := Listen()
	if err != nil {
		return nil, err
	}
	return l.Addr().(*net.TCPAddr), l.Close()
}
