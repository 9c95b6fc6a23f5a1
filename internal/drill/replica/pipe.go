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
	// stopped receives a value when the reader has come up against blocked.
	stopped chan struct{}
	drained chan struct{}
}

func newPipe(to *log) (p *pipe, err error) {
	p = &pipe{stopped: make(chan struct{}, 1), drained: make(chan struct{})}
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
			if !p.blocked.TryRLock() {
				p.stopped <- struct{}{}
				p.blocked.RLock()
			}
			to.append(bytes.ReplaceAll(buffer[:n], []byte(filler), nil))
			p.blocked.RUnlock()
		}
	}()
	return p, nil
}

// close returns once all the output of a process that has exited is in the log.
func (p *pipe) close() {
	_ = p.writer.Close()
	// A daemon that the process has started can hold the pipe open for ever.
	_ = p.reader.SetReadDeadline(time.Now().Add(10 * time.Second))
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

	// The reader is inside a read, and stops only once that has returned something.
	_, _ = r.pipe.writer.WriteString(filler)
	select {
	case <-r.pipe.stopped:
	case <-r.pipe.drained:
	}
	// This write is larger than any pipe, so it fills the pipe and then blocks.
	// There is no portable way to learn when it has, so it is given a moment.
	writing := make(chan struct{})
	go func() {
		flood := bytes.Repeat([]byte(filler), 2<<20)
		close(writing)
		_, _ = r.pipe.writer.Write(flood)
	}()
	<-writing
	time.Sleep(250 * time.Millisecond)
	return unblock
}

// CloseLog closes the reading end of the process's output, so that its next log
// line gets SIGPIPE. Later lines are lost.
func (r *Replica) CloseLog() {
	_ = r.pipe.reader.Close()
	<-r.pipe.drained
}
