package scope

import (
	"context"
	"errors"
	"io"
	"net"
	"net/url"
)

// BrokeOff reports whether err says that a call was cancelled, timed out or lost its
// connection. The other side may then still be working on it.
func BrokeOff(err error) bool {
	if _, ok := errors.AsType[*net.OpError](err); ok {
		return !NeverSent(err)
	}
	if request, ok := errors.AsType[*url.Error](err); ok && (request.Timeout() || errors.Is(err, io.EOF)) {
		return true
	}
	return errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
}

// NeverSent reports whether err is that of a failed dial.
func NeverSent(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "dial"
}

// EffectKey has a value in the context of a side effect that a term has admitted.
type EffectKey struct{}
