package lifecycle

import (
	"sync"
	"time"

	"k8s.io/klog/v2"
)

const (
	// logBlockedAfter is how long the Runner waits for a log line to be written.
	logBlockedAfter = 3 * time.Second

	// maxLogBacklog is how many lines are kept for a log that is blocked.
	maxLogBacklog = 1000

	// routineVerbosity is for lines that a healthy operator can log all the time.
	routineVerbosity = 2
)

// A logWriter keeps a blocked log, such as a full pipe, from blocking the Runner,
// which must be able to give up the lease and to shut down regardless.
//
// Each line is written by a goroutine of its own. The caller normally waits for
// it, so lines keep their order. If a line takes too long, the log counts as
// blocked. Later lines then queue behind that one, and nobody waits for them until
// the queue has drained.
type logWriter struct {
	mu      sync.Mutex
	backlog []<-chan struct{} // one channel per overdue line, closed when it is written
}

func (w *logWriter) write(line func()) {
	written := make(chan struct{})
	w.mu.Lock()
	if previous := w.lastOverdue(); previous != nil {
		if len(w.backlog) < maxLogBacklog {
			w.backlog = append(w.backlog, written)
			go func() { <-previous; line(); close(written) }()
		}
		w.mu.Unlock()
		return
	}
	w.mu.Unlock()

	go func() { line(); close(written) }()
	select {
	case <-written:
	case <-time.After(logBlockedAfter):
		w.mu.Lock()
		defer w.mu.Unlock()
		w.backlog = append(w.backlog, written)
	}
}

// blocked returns nil if the log is working. Otherwise it returns a channel that
// is closed when the lines queued so far have been written.
func (w *logWriter) blocked() <-chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.lastOverdue()
}

// lastOverdue must be called with mu held.
func (w *logWriter) lastOverdue() <-chan struct{} {
	for len(w.backlog) > 0 && isClosed(w.backlog[len(w.backlog)-1]) {
		w.backlog = w.backlog[:len(w.backlog)-1]
	}
	if len(w.backlog) == 0 {
		return nil
	}
	return w.backlog[len(w.backlog)-1]
}

// log is how the Runner writes all of its own log lines. line may run after log
// has returned, so it must not use variables that change.
func (r *Runner) log(line func(klog.Logger)) {
	logger := r.logger()
	r.logWriter.write(func() { line(logger) })
}

func (r *Runner) logger() klog.Logger {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.runCtx == nil {
		return klog.Background()
	}
	return klog.FromContext(r.runCtx)
}

// awaitLog waits until the log is not blocked. It returns false if shutdown
// begins first.
func (r *Runner) awaitLog() bool {
	for drained := r.logWriter.blocked(); drained != nil; drained = r.logWriter.blocked() {
		select {
		case <-drained:
		case <-r.stopping.Done():
			return false
		}
	}
	return true
}
