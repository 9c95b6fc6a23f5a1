package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
)

// A body is what a goroutine runs. It calls report with nil once it is ready.
type body func(ctx context.Context, report func(error)) error

type spec struct {
	name string
	role names.Role
	body body
}

func (s spec) validate() error {
	switch {
	case s.name == "":
		return errors.New("the name is empty: give every goroutine one")
	case s.body == nil:
		return errors.New("there is nothing to run: pass a value that is not nil")
	}
	return nil
}

// A Runner runs named goroutines in the order of their roles. Register them
// all, then call [Runner.Run] or [Runner.Main] once.
//
// Every function is expected to run until its context ends, unless it is a
// [Task]. An error, a panic or an early return begins a shutdown that fails.
// Mistakes in registration, such as a name used twice, fail Run too.
type Runner struct {
	opts     Options
	deadline *deadline

	// stopping ends when shutdown begins.
	stopping  context.Context
	beginStop context.CancelCauseFunc

	// announced belongs to Run's goroutine.
	announced bool

	// mu is never held while logging, since a log can block.
	mu        sync.Mutex
	caller    context.Context // Run's context; nil until Run
	specs     map[names.Role][]spec
	names     map[string]bool
	running   map[string]*goroutine
	phase     names.Phase
	unreadyAt time.Time // when shutdown made a ready process unready
	steps     map[string]time.Duration
	errs      []error
}

// New returns a Runner with nothing registered.
func New(opts Options) *Runner {
	r := &Runner{
		opts:     opts.withDefaults(),
		deadline: newDeadline(),
		specs:    map[names.Role][]spec{},
		names:    map[string]bool{},
		running:  map[string]*goroutine{},
		phase:    names.PhaseStarting,
		steps:    map[string]time.Duration{},
	}
	r.stopping, r.beginStop = context.WithCancelCause(context.Background())
	return r
}

// Serve registers a server: first up, last down, on every replica. run calls
// report with nil once it accepts connections. When its context ends it may
// finish the requests in progress under [Finishing].
func (r *Runner) Serve(name string, run func(ctx context.Context, report func(error)) error) {
	r.register(spec{name, names.RoleServer, run})
}

// Cache registers a cache. It syncs before the election, on every replica, and
// catches up after each win before anything is written.
func (r *Runner) Cache(name string, cache Cache) {
	if cache == nil {
		r.register(spec{name: name, role: names.RoleCache})
		return
	}
	r.register(spec{name, names.RoleCache, cache.Run}, spec{name + "/catch-up", names.RoleCatchUp, awaited(func(ctx context.Context) error {
		late := fmt.Errorf("not caught up within %v", r.opts.CatchUpTimeout)
		ctx, cancel := context.WithTimeoutCause(ctx, r.opts.CatchUpTimeout, late)
		defer cancel()
		err := cache.CatchUp(ctx)
		if err != nil && errors.Is(context.Cause(ctx), late) && !errors.Is(err, late) {
			return fmt.Errorf("%w: %w", late, err)
		}
		return err
	})})
}

// Background registers a loop that runs on every replica, from when the caches
// have synced until after the release. It must not write.
func (r *Runner) Background(name string, run func(context.Context) error) {
	r.register(spec{name, names.RoleBackground, readyAtOnce(run)})
}

// Init registers leader init, which runs to its end at the start of each term,
// before the write loops. It may write, and may start more write loops with
// [Go]; those begin at once.
func (r *Runner) Init(name string, run func(context.Context) error) {
	r.register(spec{name, names.RoleInit, awaited(run)})
}

// Lead registers a write loop, which runs only while this process leads. Its
// context ends when it should stop taking work. It can then finish the current
// item under [Finishing]: the lease is held until it returns.
func (r *Runner) Lead(name string, run func(context.Context) error) {
	r.register(spec{name, names.RoleWrite, readyAtOnce(run)})
}

// Stop begins a clean shutdown, and logs cause as the reason. It does not wait.
// It may be called from any goroutine, any number of times.
func (r *Runner) Stop(cause string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopping.Err() != nil {
		return
	}
	if r.phase != names.PhaseStarting {
		r.unreadyAt = time.Now()
	}
	r.phase = names.PhaseStopping
	r.deadline.tighten(r.opts.ShutdownTimeout)
	r.beginStop(errors.New(cause))
}

// heedCaller begins shutdown if Run's context has ended.
func (r *Runner) heedCaller() {
	if r.caller.Err() != nil {
		r.Stop(context.Cause(r.caller).Error())
	}
}

// isStopping looks at Run's context for itself, since a goroutine that holds
// that context can act on its end before Run has heard of it.
func (r *Runner) isStopping() bool {
	r.heedCaller()
	return r.stopping.Err() != nil
}

// fail records err for Run to return, and begins shutdown.
func (r *Runner) fail(err error) {
	r.mu.Lock()
	r.errs = append(r.errs, err)
	r.mu.Unlock()
	r.Stop(err.Error())
}

func (r *Runner) register(specs ...spec) {
	for _, s := range specs {
		if err := r.add(s); err != nil {
			err = fmt.Errorf("cannot register %s %q: %w", s.role, s.name, err)
			// Run may have returned already, and then only the log can tell.
			r.logger().Error(err, "Registration failed")
			r.fail(err)
			return
		}
	}
}

func (r *Runner) add(s spec) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.caller != nil {
		return errors.New("the runner has already started: register before Run, or start a child with lifecycle.Go")
	}
	if err := s.validate(); err != nil {
		return err
	}
	if r.names[s.name] {
		return errDuplicate
	}
	r.names[s.name] = true
	r.specs[s.role] = append(r.specs[s.role], s)
	return nil
}

var errDuplicate = errors.New("duplicate name: give each goroutine its own")

func (r *Runner) logger() klog.Logger {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.caller == nil {
		return klog.Background()
	}
	return klog.FromContext(r.caller)
}

// readyAtOnce adapts a function that later stages need not wait for.
func readyAtOnce(run func(context.Context) error) body {
	if run == nil {
		return nil
	}
	return func(ctx context.Context, report func(error)) error {
		report(nil)
		return run(ctx)
	}
}

// awaited adapts a task that must finish before the next step begins.
func awaited(run func(context.Context) error) body {
	if run == nil {
		return nil
	}
	return func(ctx context.Context, _ func(error)) error { return Task(run)(ctx) }
}
