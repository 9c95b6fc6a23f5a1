package lease

import (
	"errors"
	"net"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

type verb string

const (
	verbRead    verb = "read"
	verbAcquire verb = "acquire"
	verbRenew   verb = "renew"
	verbRelease verb = "release"
	// verbFence changes the object and not the claim, so that an earlier write
	// that is still on its way conflicts.
	verbFence verb = "fence"
)

// A request is one attempt on a lock. Every write is a compare-and-swap on
// base, or a create if base does not exist.
type request struct {
	verb  verb
	base  record
	claim claim
	// by is the identity that sends it.
	by string
	// reconnect asks for a new connection.
	reconnect bool

	sent   time.Time
	epoch  int // of the view, when sent
	writes int // sent before it
}

// conflicted reports whether err says that the lock is no longer r's base.
func (r *request) conflicted(err error) bool {
	// NotFound from a create is about the namespace.
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || r.base.exists && r.verb != verbRead && apierrors.IsNotFound(err)
}

// definite reports whether a write that ended in err can no longer land.
func definite(err error) bool {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		code := status.Status().Code
		return code >= http.StatusBadRequest && code < http.StatusInternalServerError && code != http.StatusRequestTimeout
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Op == "dial"
	}
	return err == nil
}
