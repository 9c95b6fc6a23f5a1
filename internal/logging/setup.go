// Package logging chooses where the process-wide klog sends its lines.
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
// format is "text" (or empty) for klog's own, or "json" for one object a line on
// standard error, which then takes in the packages log and log/slog too. Unless
// own is the zero Logger or klog's, it gets the lines instead, whatever the format.
//
// A verbosity of zero leaves klog's alone, since the program may have flags of
// its own for that.
func Setup(format string, verbosity int, own logr.Logger) error {
	if format != "" && format != "text" && format != "json" {
		return fmt.Errorf("%w: the logging format %q is unknown: use text or json", lifecycle.ErrUsage, format)
	}
	err := setVerbosity(verbosity) // which is to be logged in the format that was asked for

	switch {
	case own.GetSink() != nil && !isKlog(own):
		// Package log is not redirected: own may well write through it.
		klog.SetLoggerWithOptions(own, klog.ContextualLogger(true))
	case format == "json":
		logger := logr.New(newJSONSink(os.Stderr, klogVerbosity()))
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
	// Set changes the global level, whatever its receiver.
	if verbosity > 0 && new(klog.Level).Set(strconv.Itoa(verbosity)) != nil {
		return fmt.Errorf("%w: the log verbosity %d is too large: 10 already logs everything", lifecycle.ErrUsage, verbosity)
	}
	return nil
}

// isKlog reports whether logger writes to klog, which must not write back to it.
func isKlog(logger logr.Logger) bool {
	return reflect.TypeOf(logger.GetSink()) == reflect.TypeOf(klog.NewKlogr().GetSink())
}

// klogVerbosity searches for the level, since klog has no way to ask for it.
func klogVerbosity() int {
	return sort.Search(math.MaxInt32, func(level int) bool { return !klog.V(klog.Level(level + 1)).Enabled() })
}
