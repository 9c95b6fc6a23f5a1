package lifecycle

import (
	"cmp"
	"errors"
	"fmt"
	"time"
)

const (
	defaultShutdownTimeout = 2 * time.Minute
	defaultCatchUpTimeout  = 2 * time.Minute
	defaultWorkWarnAfter   = time.Minute
)

// ErrUsage marks an error as a mistake in flags or options. [Exit] exits with
// code 2 for an error that wraps it.
var ErrUsage = errors.New("bad usage")

// Options configure a [Runner]. The zero value runs without leader election.
type Options struct {
	// Elector decides when the write loops run. If it is nil, they run without an
	// election.
	Elector Elector

	// Rejoin makes the process campaign again after it loses the lease, instead of
	// exiting, provided that the write loops stop in time. Leader init and the
	// write loops are then called once per term, so they must create their own
	// queues and other single-use state.
	Rejoin bool

	// ShutdownTimeout limits the whole shutdown. Zero means two minutes.
	ShutdownTimeout time.Duration

	// CatchUpTimeout limits how long a new leader waits for its caches to catch up.
	// Zero means two minutes.
	CatchUpTimeout time.Duration

	// WorkWarnAfter is how long one item of work may run before it is reported as
	// stuck: see [Track]. Zero means one minute.
	WorkWarnAfter time.Duration

	// WorkTimeout is how long one item of work may run before the Runner shuts down
	// and fails, so that another replica can lead. That shutdown takes at most ten
	// seconds. Zero means no limit.
	WorkTimeout time.Duration

	// Linger is how long the process goes on after it has become unready, so that a
	// Service has time to stop routing to it. A leader keeps leading and working for that
	// time, up to half of ShutdownTimeout, and only then hands over.
	Linger time.Duration

	// SignalDebounce is how long [Runner.Main] ignores further signals after the
	// first TERM or INT. After that time, a second signal exits immediately.
	SignalDebounce time.Duration

	// IgnoreHangup stops [Runner.Main] from shutting down on HUP. Set it if the
	// program uses that signal itself, for example to reload its configuration.
	IgnoreHangup bool

	// Version appears in the first and the last line that [Runner.Main] logs.
	Version string
}

func (o Options) withDefaults() Options {
	o.ShutdownTimeout = cmp.Or(o.ShutdownTimeout, defaultShutdownTimeout)
	o.CatchUpTimeout = cmp.Or(o.CatchUpTimeout, defaultCatchUpTimeout)
	o.WorkWarnAfter = cmp.Or(o.WorkWarnAfter, defaultWorkWarnAfter)
	if o.Elector == nil {
		o.Elector = noElection{}
	}
	return o
}

// Validate returns every mistake in o, each wrapping [ErrUsage]. [Runner.Run]
// calls it, so you only need to call it to fail earlier.
func (o Options) Validate() error {
	o = o.withDefaults()
	var errs []error
	notNegative := func(what string, d time.Duration) {
		if d < 0 {
			errs = append(errs, fmt.Errorf("%w: the %s is %v: make it positive, or zero for the default", ErrUsage, what, d))
		}
	}
	notNegative("shutdown timeout", o.ShutdownTimeout)
	notNegative("catch-up timeout", o.CatchUpTimeout)
	notNegative("time before work counts as stuck", o.WorkWarnAfter)
	notNegative("work timeout", o.WorkTimeout)
	notNegative("linger time", o.Linger)
	notNegative("signal debounce", o.SignalDebounce)
	if o.Linger > 0 && o.Linger >= o.ShutdownTimeout {
		errs = append(errs, fmt.Errorf("%w: the linger time %v does not fit in the shutdown timeout %v: shorten the linger time or raise the timeout",
			ErrUsage, o.Linger, o.ShutdownTimeout))
	}
	return errors.Join(errs...)
}
