package lifecycle

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stepdown/stepdown/internal/handover"
	"github.com/stepdown/stepdown/internal/logqueue"
	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/internal/scope"
)

// A body is the function that a goroutine runs. It calls report with nil when the
// goroutine is ready.
type body func(ctx context.Context, report func(error)) error

// A spec describes a goroutine to start.
type spec struct {
	name string
	role names.Role
	body body
}

func (s spec) validate() error {
	switch {
	case s.name == "":
		return errors.New("the name is empty: every goroutine needs a name")
	case s.body == nil:
		return errors.New("there is nothing to run: pass a value that is not nil")
	}
	return nil
}

// A Runner runs named goroutines in the order of their roles. Register them all,
// and then call [Runner.Run] or [Runner.Main] once. What has to start or stop while
// the process runs goes into a group: see [Runner.Group].
//
// Every function must run until its context ends, unless it is a [Task]. If it
// returns early, returns an error or panics, the Runner shuts down and Run
// returns an error. A mistake in registration, such as a duplicate name, also
// makes Run fail.
type Runner struct {
	opts     Options
	id       string
	deadline *deadline

	// process holds the goroutines that are registered with the Runner itself.
	process *Group

	logs          logqueue.Queue
	stacks        stackCache
	cacheProblems scope.CacheProblems
	terms         handover.History
	workCount     atomic.Int64

	// notice is what the Elector has said about the term that it has just won.
	notice atomic.Pointer[scope.Notice]

	// writers is the stage of the process's write loops, or nil between terms.
	writers atomic.Pointer[stage]

	// uncollected is a sign, given by another package, that the program has work which
	// the Runner does not collect.
	uncollected atomic.Pointer[string]

	// maxGrace, if another package has set it, limits the grace of a process that does not rejoin.
	maxGrace atomic.Pointer[time.Duration]

	// unready ends when shutdown begins, with its cause. stopping ends when the goroutines
	// should begin to stop, which for a leader is after the linger.
	unready, stopping       context.Context
	beginUnready, beginStop context.CancelCauseFunc
	loggedShutdown          atomic.Bool

	// These are used only by Run's goroutine, so they need no lock. releaseLast is nil unless
	// the release has been put off until everything else has stopped.
	campaigned  bool
	releaseLast func()

	// mu guards the fields below. It is never held while logging, because a log can
	// block.
	mu        sync.Mutex
	runCtx    context.Context // Run's context; nil until Run
	running   map[string]*goroutine
	namesakes int // how many goroutines have had a number added to their name
	work      map[*work]bool
	phase     names.Phase
	unreadyAt time.Time // when shutdown made a ready process unready
	steps     map[string]time.Duration
	errs      []error

	groups     map[string]*supervisor
	groupStage *stage        // the stage of the supervisors; nil until it starts
	termBegins chan struct{} // closed and replaced when a term begins
	termsBegun int
}

var runnerCount atomic.Int64

// New returns a Runner with nothing registered.
func New(opts Options) *Runner {
	r := &Runner{
		opts:       opts.withDefaults(),
		id:         strconv.FormatInt(runnerCount.Add(1), 10),
		deadline:   newDeadline(nil),
		groups:     map[string]*supervisor{},
		termBegins: make(chan struct{}),
		running:    map[string]*goroutine{},
		work:       map[*work]bool{},
		phase:      names.PhaseStarting,
		steps:      map[string]time.Duration{},
	}
	r.unready, r.beginUnready = context.WithCancelCause(context.Background())
	r.stopping, r.beginStop = context.WithCancelCause(context.Background())
	r.process = r.newGroup(r.stopping, r.deadline)
	r.process.eachTerm = r.campaignForTerms
	return r
}

// Serve registers a server. Servers run on every replica, start first, and stop
// last. run must call report with nil when it accepts connections. After its
// context ends, it can use [Finishing] to complete the requests in progress.
func (r *Runner) Serve(name string, run func(ctx context.Context, report func(error)) error) {
	r.process.register(spec{name, names.RoleServer, run})
}

// Cache registers a cache. Caches sync on every replica before it joins the
// election. Each time the replica becomes the leader, its caches catch up before
// it may write.
func (r *Runner) Cache(name string, cache Cache) {
	r.process.Cache(name, cache)
}

// Background registers a loop that runs on every replica. It starts when the
// caches have synced, and stops after the lease has been released. It must not
// write to the cluster.
func (r *Runner) Background(name string, run func(context.Context) error) {
	r.process.Background(name, run)
}

// Init registers a leader init function. It runs at the start of each term, and
// the write loops start when it has returned. It may write. It may also start
// write loops with [Go], and those start immediately.
func (r *Runner) Init(name string, run func(context.Context) error) {
	r.process.Init(name, run)
}

// Lead registers a write loop, which runs only while this process is the leader.
// When its context ends, the loop should stop taking new work. It can use
// [Finishing] to complete the current item, and the lease is held until it
// returns.
func (r *Runner) Lead(name string, run func(context.Context) error) {
	r.process.Lead(name, run)
}

// Stop begins a graceful shutdown, and logs cause as the reason. It does not wait
// for the shutdown to finish. It may be called from any goroutine, any number of
// times.
func (r *Runner) Stop(cause string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.unready.Err() != nil {
		return
	}
	leading := r.phase == names.PhaseLeading
	if r.phase != names.PhaseStarting {
		r.unreadyAt = time.Now()
	}
	r.phase = names.PhaseStopping
	r.deadline.limitTo(r.opts.ShutdownTimeout)
	r.beginUnready(errors.New(cause))

	// A leader lingers first, and goes on working, so that the release is not followed by
	// seconds in which its process still runs. Any other replica stops at once, or it might
	// win with no time left to work, and lingers before its servers stop.
	if leading && r.opts.Linger > 0 {
		go func() {
			// The write loops need time to stop, however long the linger is.
			ctx, cancel := context.WithTimeout(r.stopping, r.opts.ShutdownTimeout/2)
			defer cancel()
			r.linger(ctx)
			r.skipLinger()
		}()
	} else {
		r.skipLinger()
	}
}

// skipLinger stops the goroutines now, if shutdown has begun.
func (r *Runner) skipLinger() {
	if cause := context.Cause(r.unready); cause != nil {
		r.beginStop(cause)
	}
}

func (r *Runner) stopIfRunContextEnded() {
	if r.runCtx.Err() != nil {
		r.Stop(context.Cause(r.runCtx).Error())
	}
}

// isStopping reports whether the goroutines should stop. It checks Run's context
// directly, because a goroutine that holds that context can see it end before
// Run's callback has called Stop.
func (r *Runner) isStopping() bool {
	r.stopIfRunContextEnded()
	return r.stopping.Err() != nil
}

// fail records err for Run to return, and begins shutdown.
func (r *Runner) fail(err error) {
	r.mu.Lock()
	r.errs = append(r.errs, err)
	r.mu.Unlock()
	r.Stop(err.Error())
	r.skipLinger() // a leader that has failed must not keep the lease
}

// newContext returns a context with the values of Run's context, and with what
// package scope offers. It never ends.
func (r *Runner) newContext() context.Context {
	return scope.With(context.WithoutCancel(r.runCtx), runnerScope{r})
}

// isSimulated reports whether the election is that of package stepdowntest.
func (r *Runner) isSimulated() bool {
	_, simulated := r.opts.Elector.(interface{ Simulated() })
	return simulated
}

func (r *Runner) hasElection() bool {
	_, off := r.opts.Elector.(noElection)
	return !off
}

// readyImmediately makes a body that the next stage does not wait for.
func readyImmediately(run func(context.Context) error) body {
	if run == nil {
		return nil
	}
	return func(ctx context.Context, report func(error)) error {
		report(nil)
		return run(ctx)
	}
}

// readyWhenDone makes a body that must return before the next step begins.
func readyWhenDone(run func(context.Context) error) body {
	if run == nil {
		return nil
	}
	return func(ctx context.Context, _ func(error)) error { return Task(run)(ctx) }
}

// tracked makes each call of run one item of work, as [Track] does.
func tracked(item string, run func(context.Context) error) func(context.Context) error {
	if run == nil {
		return nil
	}
	return func(ctx context.Context) error {
		defer Track(ctx, item)()
		return run(ctx)
	}
}
