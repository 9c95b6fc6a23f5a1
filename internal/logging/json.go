package logging

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"time"

	"github.com/go-logr/logr"
)

const (
	loggerKey    = "logger"
	errorKey     = "err"
	verbosityKey = "v"
)

// jsonSink stands in for logr.FromSlogHandler, which repeats keys, lets a value
// pose as the level or the message, and writes durations as nanoseconds.
type jsonSink struct {
	handler   slog.Handler
	verbosity int
	name      string
	attrs     []slog.Attr
}

func newJSONSink(w io.Writer, verbosity int) jsonSink {
	return jsonSink{handler: slog.NewJSONHandler(w, nil), verbosity: verbosity}
}

func (jsonSink) Init(logr.RuntimeInfo) {}

func (s jsonSink) Enabled(level int) bool { return level <= s.verbosity }

func (s jsonSink) Info(level int, msg string, keysAndValues ...any) {
	attrs := merge(s.attrs, keysAndValues)
	if level == 0 {
		s.write(slog.LevelInfo, msg, attrs)
		return
	}
	s.write(slog.LevelDebug, msg, append(attrs, slog.Int(verbosityKey, level)))
}

func (s jsonSink) Error(err error, msg string, keysAndValues ...any) {
	attrs := merge(s.attrs, keysAndValues)
	if err != nil {
		attrs = merge(attrs, []any{errorKey, err})
	}
	s.write(slog.LevelError, msg, attrs)
}

func (s jsonSink) WithValues(keysAndValues ...any) logr.LogSink {
	s.attrs = merge(s.attrs, keysAndValues)
	return s
}

func (s jsonSink) WithName(name string) logr.LogSink {
	if s.name != "" {
		s.name += "."
	}
	s.name += name
	return s
}

func (s jsonSink) write(level slog.Level, msg string, attrs []slog.Attr) {
	record := slog.NewRecord(time.Now(), level, msg, 0)
	record.AddAttrs(slog.String(loggerKey, s.name))
	record.AddAttrs(attrs...)
	_ = s.handler.Handle(context.Background(), record) // there is nowhere left to report it
}

// merge returns a copy of attrs with the pairs added. The last value for a key
// wins, as it does in klog's text.
func merge(attrs []slog.Attr, keysAndValues []any) []slog.Attr {
	attrs = slices.Clone(attrs)
	for pair := range slices.Chunk(keysAndValues, 2) {
		attr := slog.String(fmt.Sprint(pair[0]), "(MISSING)")
		if len(pair) == 2 {
			attr.Value = slog.AnyValue(readable{pair[1]})
		}
		switch attr.Key {
		case slog.TimeKey, slog.LevelKey, slog.MessageKey, loggerKey, verbosityKey:
			attr.Key += "_"
		}
		attrs = append(slices.DeleteFunc(attrs, func(old slog.Attr) bool { return old.Key == attr.Key }), attr)
	}
	return attrs
}

// readable renders a value as klog's text would. As a LogValuer it runs under
// slog's recover, so a method that panics on a nil pointer costs one value.
type readable struct{ value any }

func (r readable) LogValue() slog.Value {
	switch value := r.value.(type) {
	case slog.LogValuer:
		return slog.AnyValue(value)
	case logr.Marshaler:
		return slog.AnyValue(value.MarshalLog())
	case error:
		return slog.StringValue(fmt.Sprint(value))
	case json.Marshaler:
		return slog.AnyValue(value)
	case fmt.Stringer:
		return slog.StringValue(fmt.Sprint(value))
	}
	return slog.AnyValue(r.value)
}
