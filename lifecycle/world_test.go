package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/klog/v2"

	pause "github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	timeout = 2 * time.Minute
	grace   = 5 * time.Second
)

var (
	errBoom = errors.New("boom")
	errLost = errors.New("lease lost")
)

type loop = func(context.Context) error

// A world is one Runner, the fakes around it, and a transcript of what they did.
// It is also the Runner's Elector.
type world struct {
	*lifecycle.Runner
	t     *testing.T
	began time.Time

	// Set before run. A nil hook succeeds at once.
	onCampaign, onRelease, onClose loop
	onLog                          func(message string)

	ctx    context.Context
	cancel context.CancelCauseFunc
	result chan error
	over   chan struct{} // ends whatever the test left hanging

	mu     sync.Mutex
	events []event
	lines  []line
	terms  []*term
}

type event struct {
	at   time.Duration
	what string
}

// bubble runs test on a fake clock. It fails if a goroutine is left behind.
func bubble(t *testing.T, opts lifecycle.Options, test func(*testing.T, *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, newWorld(t, opts)) })
}

func newWorld(t *testing.T, opts lifecycle.Options) *world {
	w := &world{t: t, began: time.Now(), result: make(chan error, 1), over: make(chan struct{})}
	opts.Elector = w
	w.Runner = lifecycle.New(opts)
	w.ctx, w.cancel = context.WithCancelCause(klog.NewContext(context.Background(), klog.New(sink{world: w})))
	t.Cleanup(func() {
		w.cancel(nil)
		close(w.over)
		time.Sleep(time.Hour)
	})
	return w
}

// run starts the Runner, and returns once it has nothing more to do at present.
func (w *world) run() {
	go func() {
		err := w.Run(w.ctx)
		w.note("returned")
		w.result <- err
	}()
	synctest.Wait()
}

func (w *world) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (w *world) wait() error {
	w.t.Helper()
	select {
	case err := <-w.result:
		synctest.Wait()
		return err
	case <-time.After(time.Hour):
		w.t.Fatalf("Run did not return:\n%s", w.transcript())
		return nil
	}
}

// ends waits for Run to return these errors, in this order.
func (w *world) ends(want ...string) {
	w.t.Helper()
	wantError(w.t, w.wait(), strings.Join(want, "\n"))
}

func (w *world) stop() {
	w.note("stop")
	w.Stop("asked")
}

func (w *world) note(format string, args ...any) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.events = append(w.events, event{time.Since(w.began), fmt.Sprintf(format, args...)})
}

// transcript takes the events so far, one line for each instant.
func (w *world) transcript() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	var text strings.Builder
	for i, e := range w.events {
		if i == 0 || e.at != w.events[i-1].at {
			fmt.Fprintf(&text, "\n%v: %s", e.at, e.what)
		} else {
			fmt.Fprintf(&text, ", %s", e.what)
		}
	}
	w.events = nil
	return strings.TrimSpace(text.String())
}

func (w *world) expect(want string) {
	w.t.Helper()
	want = strings.TrimSpace(strings.ReplaceAll(want, "\t", ""))
	if got := w.transcript(); got != want {
		w.t.Errorf("transcript:\n%s\nwant:\n%s", got, want)
	}
}

// forget drops the events so far, which are not what the test is about.
func (w *world) forget() { w.transcript() }

// loop runs until it is cancelled, and then takes drain to return.
func (w *world) loop(name string, drain time.Duration) loop {
	return func(ctx context.Context) error {
		w.note("%s up", name)
		return w.unwind(ctx, name, drain)
	}
}

func (w *world) unwind(ctx context.Context, name string, drain time.Duration) error {
	<-ctx.Done()
	if drain > 0 {
		w.note("%s cancelled", name)
		time.Sleep(drain)
	}
	w.note("%s down", name)
	return ctx.Err()
}

func (w *world) server(name string, bind, drain time.Duration) func(context.Context, func(error)) error {
	return func(ctx context.Context, report func(error)) error {
		if sleep(ctx, bind) == nil {
			w.note("%s up", name)
			report(nil)
		}
		return w.unwind(ctx, name, drain)
	}
}

// job takes d, unless it is cancelled.
func (w *world) job(name string, d time.Duration) loop {
	return func(ctx context.Context) error {
		if err := sleep(ctx, d); err != nil {
			w.note("%s aborted", name)
			return err
		}
		w.note("%s done", name)
		return nil
	}
}

// hang ignores its context.
func (w *world) hang(context.Context) error {
	<-w.over
	return nil
}

func idle(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

func sleep(ctx context.Context, d time.Duration) error {
	pause.For(ctx, d)
	return ctx.Err()
}

type cache struct {
	run     func(context.Context, func(error)) error
	catchUp loop
}

func (c cache) Run(ctx context.Context, report func(error)) error { return c.run(ctx, report) }
func (c cache) CatchUp(ctx context.Context) error                 { return call(ctx, c.catchUp) }

func call(ctx context.Context, hook loop) error {
	if hook == nil {
		return nil
	}
	return hook(ctx)
}

func (w *world) Campaign(ctx context.Context) (lifecycle.Term, error) {
	if err := call(ctx, w.onCampaign); err != nil {
		return nil, err
	}
	w.note("won")
	w.mu.Lock()
	defer w.mu.Unlock()
	t := &term{world: w, identity: fmt.Sprint("term-", len(w.terms)+1), lost: make(chan struct{})}
	w.terms = append(w.terms, t)
	return t, nil
}

func (w *world) Close(ctx context.Context) error {
	w.note("close")
	return call(ctx, w.onClose)
}

// lose ends the current term, if there is one.
func (w *world) lose() {
	w.mu.Lock()
	terms := w.terms
	w.mu.Unlock()
	if len(terms) > 0 {
		terms[len(terms)-1].end(errLost, "lost")
	}
}

type term struct {
	world    *world
	identity string
	lost     chan struct{}

	mu  sync.Mutex
	err error
}

func (t *term) Identity() string      { return t.identity }
func (t *term) Open()                 { t.world.note("open") }
func (t *term) Lost() <-chan struct{} { return t.lost }
func (t *term) Grace() time.Duration  { return grace }
func (t *term) Abandon()              { t.end(errors.New("abandoned"), "abandon") }

func (t *term) Err() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.err
}

func (t *term) Release(ctx context.Context) error {
	t.world.note("release")
	if err := errors.Join(t.Err(), call(ctx, t.world.onRelease)); err != nil {
		t.Abandon()
		return err
	}
	t.end(errors.New("released"), "")
	return nil
}

func (t *term) end(cause error, event string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.err != nil {
		return
	}
	t.err = cause
	if event != "" {
		t.world.note("%s", event)
	}
	if errors.Is(cause, errLost) {
		close(t.lost)
	}
}

// A line is one line of the log.
type line struct {
	isError bool
	fields  map[string]string
}

type sink struct {
	world  *world
	values []any
}

func (sink) Init(klog.RuntimeInfo)                    {}
func (sink) Enabled(int) bool                         { return true }
func (s sink) Info(_ int, msg string, kv ...any)      { s.log(false, msg, kv) }
func (s sink) Error(err error, msg string, kv ...any) { s.log(true, msg, append(kv, "err", err)) }
func (s sink) WithName(name string) klog.LogSink      { return s.WithValues("logger", name) }
func (s sink) WithValues(kv ...any) klog.LogSink      { return sink{s.world, slices.Concat(s.values, kv)} }

func (s sink) log(isError bool, message string, kv []any) {
	if s.world.onLog != nil {
		s.world.onLog(message)
	}
	l := line{isError, map[string]string{"msg": message}}
	for pair := range slices.Chunk(slices.Concat(s.values, kv), 2) {
		l.fields[fmt.Sprint(pair[0])] = fmt.Sprint(pair[1])
	}
	s.world.mu.Lock()
	defer s.world.mu.Unlock()
	s.world.lines = append(s.world.lines, l)
}

// logged returns the values of keys on each line that begins with prefix.
func (w *world) logged(prefix string, keys ...string) (found []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, l := range w.lines {
		if strings.HasPrefix(l.fields["msg"], prefix) {
			var values []string
			for _, key := range keys {
				if value, ok := l.fields[key]; ok {
					values = append(values, value)
				}
			}
			found = append(found, strings.Join(values, " "))
		}
	}
	return found
}

func (w *world) expectNoErrorLogged() {
	w.t.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, l := range w.lines {
		if l.isError {
			w.t.Errorf("logged at error level: %v", l.fields)
		}
	}
}

func wantList(t *testing.T, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}

// wantError takes an empty want for nil.
func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && err.Error() != want {
		t.Errorf("got the error:\n%v\nwant:\n%s", err, want)
	}
}

func wantContains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}
