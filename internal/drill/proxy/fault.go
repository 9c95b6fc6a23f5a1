package proxy

import (
	"math"
	"net/http"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// UntilLifted is the duration of a hold that ends only when its fault is lifted.
const UntilLifted time.Duration = math.MaxInt64

// A Fault is something that goes wrong with a request. Lifting a fault ends the
// holds that it has begun.
type Fault struct {
	name string

	holdRequest, holdAnswer, holdEvents time.Duration

	dropAbandoned, passCancellation, resetRequest, resetAnswer bool

	// failure is what the proxy answers in place of the server.
	failure *metav1.Status
	// asServer makes that answer look like the server's own.
	asServer bool
	// deliver passes a request on although the proxy has answered it.
	deliver bool
	// dropEvent is the text by which the watch event to drop is known.
	dropEvent string

	once bool
}

// Stall is a network that has gone silent. Requests wait, and are dropped if
// their client gives up. Open watches deliver nothing.
func Stall() Fault {
	return Fault{name: "stall", holdRequest: UntilLifted, holdEvents: UntilLifted, dropAbandoned: true}
}

// Delay holds a request for d and then passes it on, even if its client has
// given up or died in the meantime.
func Delay(d time.Duration) Fault { return Fault{name: "delay", holdRequest: d} }

// DelayAnswer passes a request on at once, and holds the answer for d.
func DelayAnswer(d time.Duration) Fault { return Fault{name: "delay answer", holdAnswer: d} }

// LoseAnswer passes a request on, and resets the stream in place of the answer.
func LoseAnswer() Fault { return Fault{name: "lose answer", resetAnswer: true} }

// Reset resets the stream without passing the request on.
func Reset() Fault { return Fault{name: "reset", resetRequest: true} }

// Throttle answers 429 with a Retry-After of one second, as priority and
// fairness does, without passing the request on.
func Throttle() Fault {
	f := Fail(http.StatusTooManyRequests, "Too many requests, please try again later.")
	f.failure.Details = &metav1.StatusDetails{RetryAfterSeconds: 1}
	return f
}

// Fail answers with a Status of this code and message, and no Retry-After. It
// does not pass the request on.
func Fail(code int, message string) Fault {
	status := apierrors.NewGenericServerResponse(code, "", schema.GroupResource{}, "", "", 0, false).ErrStatus
	status.APIVersion, status.Kind, status.Message = "v1", "Status", message
	if code == http.StatusGone {
		status.Reason = metav1.StatusReasonExpired // as the API server has it, and as a pager needs it
	}
	return Fault{name: strconv.Itoa(code), failure: &status}
}

// FailAndDeliver answers a write at once as Fail does, and passes it on after d.
// That is what a balancer does when it gives up on a slow server.
func FailAndDeliver(code int, message string, d time.Duration) Fault {
	f := Fail(code, message)
	f.name, f.deliver, f.holdRequest = f.name+", delivered", true, d
	return f
}

// PassCancellation cancels a write at the server when its client gives up.
// Without it, the proxy carries every write through to its answer.
func PassCancellation() Fault { return Fault{name: "cancellable", passCancellation: true} }

// DropEvent loses the next watch event that contains text, such as an object's
// name. It also applies to watches that are already open.
func DropEvent(text string) Fault { return Fault{name: "drop event", dropEvent: text} }

// Lag delivers the events of watches, also of those already open, d late.
// With [UntilLifted] and [Before], it silences the open watches and no new one.
func Lag(d time.Duration) Fault { return Fault{name: "lag", holdEvents: d} }

// Once returns a fault that meets only the first matching request, and no watch
// that is already open.
func (f Fault) Once() Fault {
	f.once = true
	return f
}

// AsServer returns a fault whose failure has an Audit-Id, by which a client tells the API
// server's own answers from those of a proxy.
func (f Fault) AsServer() Fault {
	f.asServer = true
	return f
}

// String returns the name under which the fault is recorded.
func (f Fault) String() string { return f.name }
