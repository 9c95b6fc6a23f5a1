package harness

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stepdown/stepdown/internal/drill/history"
)

// ErrCallOverlap is a call to the outside service that ran outside its sender's term.
var ErrCallOverlap = errors.New("outside call that overlaps another term")

// A Call is one request to an [Outside] service. Ended is zero while it runs.
type Call struct {
	Replica, Path string
	Began, Ended  time.Time
}

// An Outside is a service beyond Kubernetes, such as a cloud's API. It records which
// replica's calls run when, and the checker judges them when the test ends.
//
// Like most real services, it finishes a call even if the caller has left. The exception
// is a path that ends in /attached: that call lasts exactly as long as its connection, and
// so stands for a process that is running.
type Outside struct {
	s      *Scenario
	server *httptest.Server
	takes  atomic.Int64

	mu    sync.Mutex
	calls []*Call
}

// Outside starts a service for the rest of the test.
func (s *Scenario) Outside() *Outside {
	o := &Outside{s: s}
	o.server = httptest.NewServer(http.HandlerFunc(o.serve))
	s.t.Cleanup(func() {
		if err := CheckCalls(s.History().Terms(), o.Calls()); err != nil && !s.Unchecked {
			s.t.Errorf("the checker found:\n%v", err)
		}
		o.server.CloseClientConnections()
		o.server.Close()
	})
	return o
}

// URL is where the named replica reaches the service. Any method and any path below it will do.
func (o *Outside) URL(replica string) string { return o.server.URL + "/" + replica }

// Take sets how long the calls take that begin from now on.
func (o *Outside) Take(d time.Duration) { o.takes.Store(int64(d)) }

func (o *Outside) serve(_ http.ResponseWriter, r *http.Request) {
	replica, path, _ := strings.Cut(r.URL.Path[1:], "/")
	call, over := &Call{Replica: replica, Path: path, Began: time.Now()}, time.After(time.Duration(o.takes.Load()))
	o.mu.Lock()
	o.calls = append(o.calls, call)
	o.mu.Unlock()

	var left <-chan struct{}
	if strings.HasSuffix(r.URL.Path, "/attached") {
		left, over = r.Context().Done(), nil
	}
	select {
	case <-over:
	case <-left:
	case <-o.s.t.Context().Done():
		return // it has not ended
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	call.Ended = time.Now()
}

// Calls returns the calls so far, in the order in which they began.
func (o *Outside) Calls() (calls []Call) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, call := range o.calls {
		calls = append(calls, *call)
	}
	return calls
}

// Await returns the replica's first call that has all the properties, waiting for one if need be.
func (o *Outside) Await(replica string, properties ...func(Call) bool) (found Call) {
	o.s.t.Helper()
	o.s.Eventually(func(context.Context) error {
		for _, found = range o.Calls() {
			if found.Replica == replica && !slices.ContainsFunc(properties, func(has func(Call) bool) bool { return !has(found) }) {
				return nil
			}
		}
		return fmt.Errorf("%s has made no such call to the outside service", replica)
	})
	return found
}

// CheckCalls judges calls as the checker judges writes: each must begin in a term of its
// sender, and end before another replica's term begins.
func CheckCalls(terms []history.Term, calls []Call) error {
	var found history.Violations
	for _, call := range calls {
		began := history.TermAt(terms, call.Began)
		if began < 0 || terms[began].Client != call.Replica {
			found.Add(fmt.Errorf("%w: %s began %q at %s without the Lease", ErrCallOverlap, call.Replica, call.Path, call.Began.Format(time.StampMilli)))
			continue
		}
		for _, next := range terms[began+1:] {
			if next.Client != call.Replica && (call.Ended.IsZero() || call.Ended.After(next.Began)) {
				found.Add(fmt.Errorf("%w: %q of %s was running when %s took over at %s", ErrCallOverlap, call.Path, call.Replica, next.Client, next.Began.Format(time.StampMilli)))
			}
		}
	}
	return errors.Join(found...)
}
