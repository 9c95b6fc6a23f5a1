package logging

import (
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"slices"

	"github.com/go-logr/logr"
)

const (
	loggerKey    = "logger"
	verbosityKey = "v"
)

// newJSONLogger returns a logger that writes one JSON object per line. Every line
// has the fields time, level, msg and logger. An error adds err, and a verbose
// line adds v.
func newJSONLogger(w io.Writer, verbosity int) logr.Logger {
	handler := slog.NewJSONHandler(w, &slog.HandlerOptions{Level: slog.Level(-verbosity), ReplaceAttr: formatAttr})
	return logr.New(namedSink{LogSink: logr.FromSlogHandler(handler).GetSink()})
}

// formatAttr writes values in the form that klog's text output uses, so that a
// duration, for example, is "1.5s" and not a count of nanoseconds.
func formatAttr(_ []string, attr slog.Attr) slog.Attr {
	if level, ok := attr.Value.Any().(slog.Level); ok && level < slog.LevelInfo {
		return slog.String(attr.Key, slog.LevelDebug.String()) // slog would write DEBUG+2 for V(2)
	}
	if kind := attr.Value.Kind(); kind == slog.KindAny || kind == slog.KindDuration {
		return slog.Any(attr.Key, readable{attr.Value.Any()})
	}
	return attr
}

// readable formats a value through its own methods. It is a LogValuer so that
// slog recovers if one of them panics.
type readable struct{ value any }

func (r readable) LogValue() slog.Value {
	switch value := r.value.(type) {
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

// namedSink adds the fields logger and v. logr's slog sink has no v, and joins
// names with a slash, which could not be told from the slash in the name of a
// child goroutine.
type namedSink struct {
	logr.LogSink
	name string
}

func (s namedSink) WithName(name string) logr.LogSink {
	if s.name != "" {
		name = s.name + "." + name
	}
	return namedSink{s.LogSink, name}
}

func (s namedSink) WithValues(pairs ...any) logr.LogSink {
	return namedSink{s.LogSink.WithValues(renameReserved(pairs)...), s.name}
}

func (s namedSink) Info(level int, msg string, pairs ...any) {
	fields := []any{loggerKey, s.name}
	if level > 0 {
		fields = append(fields, verbosityKey, level)
	}
	s.LogSink.Info(level, msg, append(fields, renameReserved(pairs)...)...)
}

func (s namedSink) Error(err error, msg string, pairs ...any) {
	s.LogSink.Error(err, msg, append([]any{loggerKey, s.name}, renameReserved(pairs)...)...)
}

// renameReserved appends an underscore to any key that would hide one of the
// line's own fields. ReplaceAttr cannot do this, because it cannot tell a
// caller's "msg" from the real one.
func renameReserved(pairs []any) []any {
	pairs = slices.Clone(pairs)
	for i := 0; i < len(pairs); i += 2 {
		switch key, _ := pairs[i].(string); key {
		case slog.TimeKey, slog.LevelKey, slog.MessageKey, loggerKey, verbosityKey:
			pairs[i] = key + "_"
		}
	}
	return pairs
}
