// Package logqueue keeps a blocked log from blocking its writers. A log's destination can
// block for ever, as a full pipe does, and a process must go on renewing, releasing and
// shutting down when it does.
package logqueue

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
)

const (
	// BlockedAfter is how long a line has to wait before the log counts as blocked.
	BlockedAfter = 3 * time.Second

	// maxLines bounds the memory that a blocked log can take up.
	maxLines = 1000

	// Lines up to ownVerbosity, which is the most that the library uses, are always
	// queued. client-go logs whole requests at levels up to maxVerbosity.
	ownVerbosity = 2
	maxVerbosity = 10
)

// A Queue writes log lines in order, on a goroutine that runs only while there are
// lines to write. The zero value is ready to use.
type Queue struct {
	// verbosity is the logger's, as of the last line that was written.
	verbosity atomic.Int32

	mu      sync.Mutex
	lines   []line // the first is being written
	dropped int
}

type line struct {
	write   func()
	queued  time.Time
	written chan struct{}
}

// Add queues a call of write. If the log is blocked and the queue is full, it drops the
// line, and later reports the count to logger. A burst alone loses nothing.
func (q *Queue) Add(logger logr.Logger, write func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.lines) > maxLines && q.isBlocked() {
		q.dropped++
		return
	}
	dropped := q.dropped
	q.dropped = 0
	q.lines = append(q.lines, line{queued: time.Now(), written: make(chan struct{}), write: func() {
		if dropped > 0 {
			logger.Info("Warning: lines were dropped while the log was blocked", "lines", dropped)
		}
		write()
	}})
	if len(q.lines) == 1 {
		go q.drain(q.lines[0])
	}
}

func (q *Queue) drain(next line) {
	for more := true; more; {
		next.write()
		q.mu.Lock()
		close(next.written)
		q.lines = q.lines[1:]
		if more = len(q.lines) > 0; more {
			next = q.lines[0]
		}
		q.mu.Unlock()
	}
}

// Flush waits until the lines queued so far have been written, but no longer than limit,
// and not at all if the log is blocked.
func (q *Queue) Flush(limit time.Duration) {
	if written, blocked := q.Pending(); written != nil && !blocked {
		select {
		case <-written:
		case <-time.After(limit):
		}
	}
}

// Pending returns a channel that is closed when the lines queued so far have been written,
// or nil if there are none. It also reports whether the log is blocked.
func (q *Queue) Pending() (written <-chan struct{}, blocked bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.lines) == 0 {
		return nil, false
	}
	return q.lines[len(q.lines)-1].written, q.isBlocked()
}

func (q *Queue) isBlocked() bool { return time.Since(q.lines[0].queued) >= BlockedAfter }

// Wrap returns a logger that writes to logger through q, and so never blocks.
func (q *Queue) Wrap(logger logr.Logger) logr.Logger { return logr.New(sink{q, logger}) }

type sink struct {
	queue  *Queue
	logger logr.Logger
}

func (sink) Init(logr.RuntimeInfo) {}

// Enabled does not ask the logger, because even that can block: with -vmodule, klog
// takes the mutex that a blocked write holds.
func (s sink) Enabled(level int) bool {
	return level <= max(ownVerbosity, int(s.queue.verbosity.Load()))
}

func (s sink) Info(level int, message string, keysAndValues ...any) {
	s.queue.Add(s.logger, func() {
		s.logger.V(level).Info(message, keysAndValues...)
		var verbosity int32
		for verbosity < maxVerbosity && s.logger.V(int(verbosity)+1).Enabled() {
			verbosity++
		}
		s.queue.verbosity.Store(verbosity)
	})
}

func (s sink) Error(err error, message string, keysAndValues ...any) {
	s.queue.Add(s.logger, func() { s.logger.Error(err, message, keysAndValues...) })
}

func (s sink) WithName(name string) logr.LogSink { return sink{s.queue, s.logger.WithName(name)} }

func (s sink) WithValues(keysAndValues ...any) logr.LogSink {
	return sink{s.queue, s.logger.WithValues(keysAndValues...)}
}
