// Package logqueue makes logging asynchronous. A log destination can block for ever,
// as a full pipe does, and the elector must go on renewing, releasing and timing out
// when it does.
package logqueue

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
)

const (
	// maxLines bounds the memory that a blocked log can take up.
	maxLines = 1000

	// Lines up to ownVerbosity, which is the most that the elector uses, are always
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
	lines   []func()
	dropped int
	// drained is nil while the queue is idle, and is closed when it becomes so.
	drained chan struct{}
}

// Wrap returns a logger that writes to logger through q, and so never blocks.
func (q *Queue) Wrap(logger logr.Logger) logr.Logger { return logr.New(sink{q, logger}) }

// Flush waits until the queue is empty, but no longer than limit.
func (q *Queue) Flush(limit time.Duration) {
	q.mu.Lock()
	drained := q.drained
	q.mu.Unlock()
	if drained == nil {
		return
	}
	select {
	case <-drained:
	case <-time.After(limit):
	}
}

func (q *Queue) add(logger logr.Logger, line func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.lines) >= maxLines {
		q.dropped++
		return
	}
	if dropped := q.dropped; dropped > 0 {
		q.dropped = 0
		q.lines = append(q.lines, func() { logger.Info("Warning: lines were dropped while the log was blocked", "lines", dropped) })
	}
	q.lines = append(q.lines, line)
	if q.drained == nil {
		q.drained = make(chan struct{})
		go func() {
			for line := q.next(); line != nil; line = q.next() {
				line()
			}
		}()
	}
}

// next returns the oldest line. If there is none, it marks the queue as idle.
func (q *Queue) next() func() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.lines) == 0 {
		close(q.drained)
		q.lines, q.drained = nil, nil
		return nil
	}
	line := q.lines[0]
	q.lines = q.lines[1:]
	return line
}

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
	s.queue.add(s.logger, func() {
		s.logger.V(level).Info(message, keysAndValues...)
		var verbosity int32
		for verbosity < maxVerbosity && s.logger.V(int(verbosity)+1).Enabled() {
			verbosity++
		}
		s.queue.verbosity.Store(verbosity)
	})
}

func (s sink) Error(err error, message string, keysAndValues ...any) {
	s.queue.add(s.logger, func() { s.logger.Error(err, message, keysAndValues...) })
}

func (s sink) WithName(name string) logr.LogSink { return sink{s.queue, s.logger.WithName(name)} }

func (s sink) WithValues(keysAndValues ...any) logr.LogSink {
	return sink{s.queue, s.logger.WithValues(keysAndValues...)}
}
