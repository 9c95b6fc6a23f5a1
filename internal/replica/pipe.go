package replica

import (
	"bytes"
	"os"
	"sync"
	"time"
)

// filler is what BlockLog fills the pipe with. It never reaches the log.
const filler = "\x00"

// A pipe carries a process's output to its log, as a container runtime's does.
type pipe struct {
	reader, writer *os.File
	// blocked is write-locked while nobody is to read.
	blocked sync.RWMutex
	drained chan struct{}
}

func newPipe(to *log) (p *pipe, err error) {
	p = &pipe{drained: make(chan struct{})}
	if p.reader, p.writer, err = os.Pipe(); err != nil {
		return nil, err
	}
	go func() {
		defer close(p.drained)
		defer p.reader.Close()
		buffer := make([]byte, 32<<10)
		for err := error(nil); err == nil; {
			var n int
			n, err = p.reader.Read(buffer)
			p.blocked.RLock()
			to.append(bytes.ReplaceAll(buffer[:n], []byte(filler), nil))
			p.blocked.RUnlock()
		}
	}()
	return p, nil
}

// close returns once all the output of a process that has exited is in the log.
func (p *pipe) close() {
	_ = p.writer.Close()
	<-p.drained
}

// BlockLog stops reading the process's output and fills the pipe, so that its
// next log line blocks until unblock is called.
func (r *Replica) BlockLog() (unblock func()) {
	r.pipe.blocked.Lock()
	unblock = sync.OnceFunc(r.pipe.blocked.Unlock)
	go func() {
		<-r.process.Done()
		unblock()
	}()

	// The pipe is full when a page no longer goes in.
	page := bytes.Repeat([]byte(filler), os.Getpagesize())
	for {
		written := make(chan error, 1)
		go func() {
			_, err := r.pipe.writer.Write(page)
			written <- err
		}()
		select {
		case err := <-written:
			if err != nil {
				return unblock
			}
		case <-time.After(250 * time.Millisecond):
			return unblock
		}
	}
}

// CloseLog closes the reading end of the process's output, so that its next log
// line gets SIGPIPE. Later lines are lost.
func (r *Replica) CloseLog() {
	_ = r.pipe.reader.Close()
	<-r.pipe.drained
}
