package catchup

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"k8s.io/klog/v2"
)

const (
	// silenceLimit is clearly more than the minute between the server's bookmarks.
	silenceLimit = 80 * time.Second
	// silenceRecheck is how often a silent watch asks for its turn to be reopened.
	silenceRecheck = 5 * time.Second
	// settleTime is how long a resumed watch takes to deliver what it has missed,
	// or to be told that its version has expired.
	settleTime = 500 * time.Millisecond
	// minWatchAge keeps a reflector from taking the end of its watch for an error,
	// which it does within the first second.
	minWatchAge = 1100 * time.Millisecond
	// minGap tells two events apart from two reads of one event.
	minGap = time.Millisecond
)

var (
	errRestart = errors.New("the watch was ended in order to repair the cache")
	errSilent  = errors.New("the watch was ended because it was silent")
)

// An openWatch is the response body of an informer's watch. It notices silence,
// and can be ended in a way that the reflector takes for a normal end.
type openWatch struct {
	stream *stream
	server *server
	kind   requestKind
	cancel context.CancelCauseFunc
	sentAt time.Time
	// lifetime is how long the server was asked to keep the watch open, or zero.
	lifetime time.Duration
	// followsSilence is true if this watch replaces one that was silent.
	followsSilence bool

	// These are set when the server has accepted the watch.
	ctx  context.Context
	body io.ReadCloser
	// versionBefore is the reflector's version at that moment.
	versionBefore string

	mu              sync.Mutex
	dataAt          time.Time
	silence, settle *time.Timer
	// gaps holds the latest pauses between events, oldest first.
	gaps [3]time.Duration
	// endedBy is the error that cut the watch short, if one did.
	endedBy error
}

func newOpenWatch(s *stream, server *server, req *http.Request, cancel context.CancelCauseFunc, previous *openWatch) *openWatch {
	seconds, _ := strconv.Atoi(req.URL.Query().Get("timeoutSeconds"))
	return &openWatch{
		stream: s, server: server, kind: kindOf(req), cancel: cancel, sentAt: time.Now(), dataAt: time.Now(),
		lifetime:       time.Duration(seconds) * time.Second,
		followsSilence: previous != nil && errors.Is(previous.endError(), errSilent),
	}
}

func (w *openWatch) opened(ctx context.Context, body io.ReadCloser, version string) io.ReadCloser {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ctx, w.body, w.versionBefore = ctx, body, version
	w.silence = time.AfterFunc(silenceLimit, w.checkSilence)
	// If the watch is still open by then, the reflector has kept its store.
	w.settle = time.AfterFunc(settleTime, w.stream.informer.checkIfBroken)
	return w
}

func (w *openWatch) Read(p []byte) (int, error) {
	n, err := w.body.Read(p)
	if n > 0 {
		w.received()
	}
	if errors.Is(err, io.EOF) && time.Since(w.sentAt) < w.lifetime-silenceRecheck {
		w.stream.broke() // the server is shutting down, or has lost its own watch of etcd
	}
	if err == nil || errors.Is(err, io.EOF) {
		return n, err
	}

	err = causeOr(w.ctx, err)
	w.mu.Lock()
	w.endedBy = err
	w.mu.Unlock()
	if w.ctx.Err() == nil {
		w.stream.broke()
	}
	if errors.Is(err, errRestart) || errors.Is(err, errSilent) {
		return n, io.EOF
	}
	return n, err
}

func (w *openWatch) received() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if gap := time.Since(w.dataAt); gap >= minGap {
		w.gaps = [...]time.Duration{w.gaps[1], w.gaps[2], gap}
	}
	if w.dataAt = time.Now(); w.followsSilence && w.dataAt.Sub(w.sentAt) < settleTime {
		w.server.foundStalledWatch()
	}
}

func (w *openWatch) Close() error {
	w.cancel(nil)
	w.stream.locked(func() {
		if w.stream.watch == w {
			w.stream.watch = nil
		}
	})
	w.mu.Lock()
	w.silence.Stop()
	w.settle.Stop()
	w.mu.Unlock()
	return w.body.Close()
}

func (w *openWatch) silentFor() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	return time.Since(w.dataAt)
}

// untilOverdue is how long it is until the watch has been silent for three times its
// median pause. If events keep their pace, the next one will most likely come before then.
func (w *openWatch) untilOverdue() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	gaps := w.gaps
	slices.Sort(gaps[:])
	return 3*gaps[1] - time.Since(w.dataAt)
}

func (w *openWatch) checkSilence() {
	silence := w.silentFor()
	overdue := w.lifetime > 0 && time.Since(w.sentAt) > w.lifetime+silenceRecheck
	if silence >= silenceLimit && (overdue || w.server.mayReopen()) {
		w.cancel(errSilent)
		i := w.stream.informer
		klog.FromContext(i.logContext()).V(2).Info("Reopening a silent watch", "resource", i.String(), "silentFor", silence)
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ctx.Err() == nil {
		w.silence.Reset(max(silenceLimit-silence, silenceRecheck))
	}
}

func (w *openWatch) endError() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.endedBy
}

// failedToList reports whether w was a streaming list that the server ended, or
// left silent, before the reflector got a new version from it. w may be nil.
func (w *openWatch) failedToList(version string) bool {
	if w == nil || w.kind != streamingList || w.versionBefore != version {
		return false
	}
	// The reflector closes a watch on an error event, which cancels its context.
	err := w.endError()
	return err == nil || errors.Is(err, context.Canceled) || errors.Is(err, errSilent)
}

// cancelOnClose frees the context of a request along with its response.
type cancelOnClose struct {
	io.ReadCloser
	cancel context.CancelCauseFunc
}

func (c cancelOnClose) Close() error {
	defer c.cancel(nil)
	return c.ReadCloser.Close()
}
