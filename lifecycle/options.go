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
)

// ErrUsage marks an error as a mistake in flags or options. [Exit] gives such
// an error the exit code 2.
var ErrUsage = errors.New("bad usage")

// Options configure a [Runner]. The zero value runs without an election.
type Options struct {
	// Elector decides when write loops run. If nil, they run at once.
	Elector Elector

	// Rejoin keeps the process up after a lost lease, if the write loops exit
	// in time. Leader init and the loops are then called afresh for each term,
	// so they must make their own queues and other single-use state.
	Rejoin bool

	// ShutdownTimeout bounds the whole shutdown. Zero means two minutes.
	ShutdownTimeout time.Duration

	// CatchUpTimeout bounds the wait for caches after a win. Zero means two
	// minutes.
	CatchUpTimeout time.Duration

	// Linger keeps servers and caches running until this long after the process
	// went unready, so that a Service can stop routing to it first. It does not
	// delay the release.
	Linger time.Duration

	// SignalDebounce is how long after the first TERM or INT [Runner.Main]
	// takes a repeat for the same signal, instead of exiting at once.
	SignalDebounce time.Duration

	// Version appears in the last line that [Runner.Main] logs.
	Version string
}

func (o Options) withDefaults() Options {
	o.ShutdownTimeout = cmp.Or(o.ShutdownTimeout, defaultShutdownTimeout)
	o.CatchUpTimeout = cmp.Or(o.CatchUpTimeout, defaultCatchUpTimeout)
	if o.Elector == nil {
		o.Elector = unopposed{}
	}
	return o
}

// Validate reports every mistake in o, each wrapping [ErrUsage]. [Runner.Run]
// calls it, so call it yourself only to fail sooner.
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
	notNegative("linger time", o.Linger)
	notNegative("signal debounce", o.SignalDebounce)
	if o.Linger > 0 && o.Linger >= o.ShutdownTimeout {
		errs = append(errs, fmt.Errorf("%w: the linger time %v does not fit in the shutdown timeout %v: shorten the one or lengthen the other",
			ErrUsage, o.Linger, o.ShutdownTimeout))
	}
	return errors.Join(errs...)
}
