// Package logging configures where klog, and so the whole process, sends its
// logs.
package logging

import (
	"fmt"
	"log/slog"
	"math"
	"os"
	"reflect"
	"sort"
	"strconv"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// Setup configures klog. Like klog's own setters, it must be called before any
// other goroutine logs.
//
// format is "text" (or empty) for klog's usual output, or "json" for one JSON
// object per line on standard error. JSON also applies to the packages log and
// log/slog. If custom is set, it receives the logs instead and format is ignored,
// unless custom itself writes to klog.
//
// A verbosity of zero leaves klog's verbosity unchanged, because the program may
// set it through flags of its own.
func Setup(format string, verbosity int, custom logr.Logger) error {
	if format != "" && format != "text" && format != "json" {
		return fmt.Errorf("%w: the logging format %q is unknown: use text or json", lifecycle.ErrUsage, format)
	}
	// Carry on after an error, so that the caller logs it in the requested format.
	err := setVerbosity(verbosity)

	switch {
	case custom.GetSink() != nil && !isKlog(custom):
		// Do not redirect package log here, because custom may write through it.
		klog.SetLoggerWithOptions(custom, klog.ContextualLogger(true))
	case format == "json":
		logger := newJSONLogger(os.Stderr, klogVerbosity())
		klog.SetLoggerWithOptions(logger, klog.ContextualLogger(true))
		slog.SetDefault(slog.New(logr.ToSlogHandler(logger)))
	}
	return err
}

// setVerbosity sets the level that klog.V checks before it asks any logger.
func setVerbosity(verbosity int) error {
	if verbosity < 0 {
		return fmt.Errorf("%w: the log verbosity is %d: use 0 or more", lifecycle.ErrUsage, verbosity)
	}
	// Level.Set changes klog's global level, regardless of its receiver.
	if verbosity > 0 && new(klog.Level).Set(strconv.Itoa(verbosity)) != nil {
		return fmt.Errorf("%w: the log verbosity %d is too large: 10 already logs everything", lifecycle.ErrUsage, verbosity)
	}
	return nil
}

// isKlog reports whether logger writes to klog. Sending klog's output to such a
// logger would loop.
func isKlog(logger logr.Logger) bool {
	return reflect.TypeOf(logger.GetSink()) == reflect.TypeOf(klog.NewKlogr().GetSink())
}

// klogVerbosity finds klog's verbosity by binary search, because klog has no
// getter for it.
func klogVerbosity() int {
	return sort.Search(math.MaxInt32, func(level int) bool { return !klog.V(klog.Level(level + 1)).Enabled() })
}
