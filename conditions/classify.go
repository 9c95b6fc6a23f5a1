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

	"github.com/stepdown/stepdown/lifecycle"
)

// A classification sorts the parts of an error into the three kinds that the
// package comment describes. It keeps the message of each part.
type classification struct {
	permanent, transient []string
	interrupted          bool
}

func classify(err error) classification {
	var c classification
	c.add("", err)
	return c
}

// add classifies err, or each of its parts if it is a joined error. prefix is the
// text that the errors wrapping err put in front of it.
func (c *classification) add(prefix string, err error) {
	if err == nil {
		return
	}
	for inner := err; inner != nil; inner = errors.Unwrap(inner) {
		if parts := joinedErrors(inner); len(parts) > 0 {
			if before, _, found := strings.Cut(err.Error(), inner.Error()); found {
				prefix += before
			}
			for _, part := range parts {
				c.add(prefix, part)
			}
			return
		}
	}
	switch {
	case isInterruption(err):
		c.interrupted = true
	case isTransient(err):
		c.transient = append(c.transient, prefix+err.Error())
	default:
		c.permanent = append(c.permanent, prefix+err.Error())
	}
}

// joinedErrors returns the parts of an errors.Join or an Aggregate, and nil for
// any other error. An error made with two %w verbs also unwraps to a list, but it
// describes a single failure. The only way to tell it from a join is to compare
// the messages.
func joinedErrors(err error) []error {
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
	return errors.Is(err, lifecycle.ErrNotLeading) || errors.Is(err, context.Canceled)
}

// The API server answers 500 to these, but the same request can never succeed.
var permanentServerErrors = []string{"request is too large", "larger than max"}

var backendFailures = []string{"rpc error", "etcdserver:", "connection refused", "connection reset", "context deadline exceeded"}

// An API server answers 403 with these while it starts, until its authorizer and
// its admission plugins have synced. It does the same just after a role or a quota
// has been created.
var transientDenials = []string{`forbidden: User "`, "not yet ready to handle request", "status unknown for quota"}

func isTransientStatus(status *apierrors.StatusError) bool {
	switch code := status.Status().Code; code {
	case http.StatusConflict, http.StatusRequestTimeout, http.StatusTooManyRequests:
		return true
	case http.StatusUnauthorized: // The token may be about to be reloaded.
		return true
	case http.StatusForbidden:
		return containsAny(status, transientDenials)
	case http.StatusInternalServerError:
		if containsAny(status, permanentServerErrors) {
			return false
		}
		// A webhook that denies a request has made a decision, unless it is passing
		// on trouble of its own.
		if strings.Contains(status.Error(), "denied the request") {
			return apierrors.IsServerTimeout(status) || containsAny(status, backendFailures)
		}
		// Failures of etcd and of calls to webhooks have too many wordings to list.
		return true
	default:
		return code > http.StatusInternalServerError
	}
}

func isTransient(err error) bool {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		return isTransientStatus(status)
	}
	if _, ok := errors.AsType[*net.OpError](err); ok {
		return true
	}
	// Count an EOF only if it comes from a request. Any other EOF could be a parse
	// error.
	if request, ok := errors.AsType[*url.Error](err); ok && utilnet.IsProbableEOF(request) {
		return true
	}
	return errors.Is(err, context.DeadlineExceeded) || utilnet.IsTimeout(err) ||
		utilnet.IsConnectionReset(err) || utilnet.IsConnectionRefused(err) || containsAny(err, brokenStreamMessages)
}

// net/http and client-go have no exported error types for these broken
// connections.
var brokenStreamMessages = []string{
	"http2: client connection lost",
	"http2: server sent GOAWAY",
	"stream error: stream ID",
	"error when reading response body",
}

func containsAny(err error, phrases []string) bool {
	text := err.Error()
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(text, phrase) })
}
