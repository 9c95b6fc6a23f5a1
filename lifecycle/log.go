package lifecycle

import (
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/logqueue"
)

// routineVerbosity is for lines that a healthy operator can log all the time.
const routineVerbosity = 2

// log is how the Runner writes all of its own log lines. It normally waits for the line,
// which keeps it in order with those of the program. But the Runner must be able to give
// up the lease and to shut down even if the log is blocked. So line may run after log has
// returned, and must not use variables that change.
func (r *Runner) log(line func(klog.Logger)) {
	logger := r.logger()
	r.logs.Add(logger, func() { line(logger) })
	r.logs.Flush(logqueue.BlockedAfter)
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
	for written, blocked := r.logs.Pending(); blocked; written, blocked = r.logs.Pending() {
		select {
		case <-written:
		case <-r.stopping.Done():
			return false
		}
	}
	return true
}
