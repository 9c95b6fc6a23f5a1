package conditions

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	utilerrors "k8s.io/apimachinery/pkg/util/errors"
	utilnet "k8s.io/apimachinery/pkg/util/net"

	"github.com/stepdown/stepdown/lease"
)

// A verdict holds the texts of an error's parts, by kind.
type verdict struct {
	permanent, transient []string
	interrupted          bool
}

func judge(err error) verdict {
	var v verdict
	v.add("", err)
	return v
}

// add files err. prefix is what its wrappers said before it.
func (v *verdict) add(prefix string, err error) {
	if err == nil {
		return
	}
	for inner := err; inner != nil; inner = errors.Unwrap(inner) {
		if parts := independentParts(inner); len(parts) > 0 {
			if before, _, found := strings.Cut(err.Error(), inner.Error()); found {
				prefix += before
			}
			for _, part := range parts {
				v.add(prefix, part)
			}
			return
		}
	}
	switch {
	case isInterruption(err):
		v.interrupted = true
	case isTransient(err):
		v.transient = append(v.transient, prefix+err.Error())
	default:
		v.permanent = append(v.permanent, prefix+err.Error())
	}
}

// independentParts returns the failures that err merely lists. An error made
// with %w twice unwraps as a join does, but is one failure with two labels, and
// only its text tells the two apart.
func independentParts(err error) []error {
	switch list := err.(type) { //nolint:errorlint // the caller walks the chain
	case utilerrors.Aggregate:
		return list.Errors()
	case interface{ Unwrap() []error }:
		if joined := errors.Join(list.Unwrap()...); joined != nil && joined.Error() == err.Error() {
			return list.Unwrap()
		}
	}
	return nil
}

func isInterruption(err error) bool {
	_, refused := errors.AsType[*lease.RefusedError](err)
	return refused || errors.Is(err, context.Canceled)
}

// The API server passes these on from etcd and from webhooks as a plain 500.
var transientCauses = []string{"rpc error", "etcdserver:", "connection refused", "connection reset", "context deadline exceeded"}

// etcd will never accept the request that it answers with one of these.
var tooLarge = []string{"request is too large", "larger than max"}

func isTransient(err error) bool {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		switch status.Status().Code {
		case http.StatusConflict, http.StatusRequestTimeout, http.StatusTooManyRequests,
			http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
			return true
		case http.StatusInternalServerError:
			return apierrors.IsServerTimeout(err) || mentions(status, transientCauses) && !mentions(status, tooLarge)
		}
		return false
	}
	if _, ok := errors.AsType[*net.OpError](err); ok {
		return true
	}
	// A bare EOF is as likely to come from a parser as from a connection.
	if request, ok := errors.AsType[*url.Error](err); ok && utilnet.IsProbableEOF(request) {
		return true
	}
	return errors.Is(err, context.DeadlineExceeded) || utilnet.IsTimeout(err) ||
		utilnet.IsConnectionReset(err) || utilnet.IsConnectionRefused(err) || mentions(err, brokenStreams)
}

// net/http and client-go give these no type.
var brokenStreams = []string{
	"http2: client connection lost",
	"http2: server sent GOAWAY",
	"stream error: stream ID",
	"error when reading response body",
}

func mentions(err error, phrases []string) bool {
	text := err.Error()
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(text, phrase) })
}
