package election

import (
	"errors"
	"net"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// A Verb is what a request does to a lock.
type Verb string

const (
	// Read gets the current record.
	Read Verb = "read"
	// Acquire writes a new claim for the sender.
	Acquire Verb = "acquire"
	// Renew writes the sender's claim again, with a new timestamp.
	Renew Verb = "renew"
	// Release writes an empty claim, or deletes a leader-for-life lock.
	Release Verb = "release"
	// Shorten writes a dead holder's claim again, with the shortest duration.
	Shorten Verb = "shorten"
	// Invalidate changes the object but not the claim, so that an earlier write that is
	// still on its way will conflict.
	Invalidate Verb = "invalidate"
)

// A Request is one attempt to read or write a lock.
type Request struct {
	Verb Verb
	// Base is the state that the sender last saw. A write must be a
	// compare-and-swap on it, or a create if Base does not exist.
	Base Record
	// Claim and Note are what every write but Invalidate stores.
	Claim Claim
	Note  Note
	// Sender is the identity of the campaign that made the request.
	Sender string

	// SentAt is no later than the moment when the request left the process.
	SentAt time.Time
	// Generation is that of the sender's [View] at SentAt.
	Generation int
	// covers is until when an Acquire or a Renew keeps standbys out, if it succeeds.
	covers time.Time
	// writesBefore is the number of writes to the lock that were sent earlier.
	writesBefore int
}

// Conflicted reports whether err says that the lock has changed from r.Base.
func (r *Request) Conflicted(err error) bool {
	// NotFound from an update means that the lock was deleted. From a create it
	// means that the namespace is missing, which is an ordinary failure.
	deleted := r.Verb != Read && r.Base.Exists && apierrors.IsNotFound(err)
	return deleted || apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err)
}

// UncertainStatus reports whether a write that was answered with this HTTP status may
// still be applied. A proxy answers 502, 503 or 504 when it gives up on the API server,
// and the API server answers 500 or 504 when it gives up on etcd.
func UncertainStatus(code int) bool {
	return code >= http.StatusInternalServerError || code == http.StatusRequestTimeout
}

// Rejected reports whether a write that failed with err was certainly not
// applied: the server refused it, or it never left this machine. After any other
// error the write may have landed, or may still land.
func Rejected(err error) bool {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		code := int(status.Status().Code)
		return code >= http.StatusBadRequest && !UncertainStatus(code)
	}
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "dial"
}
