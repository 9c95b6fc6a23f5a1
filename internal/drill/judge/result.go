package judge

import (
	"encoding/json"
	"time"

	"github.com/stepdown/stepdown/internal/drill/plain"
)

// A Verdict is the outcome of a drill.
type Verdict string

// The verdicts.
const (
	Pass         Verdict = "pass"
	Fail         Verdict = "fail"
	Inconclusive Verdict = "inconclusive"
)

// A Result is the judgement of one drill. It holds no request body, and all its
// text is printable. Its JSON form is the command's output.
type Result struct {
	Drill       string  `json:"name"`
	Description string  `json:"description"`
	Verdict     Verdict `json:"verdict"`
	// Reason says why the drill is inconclusive, and what to do about it.
	Reason string `json:"reason,omitempty"`

	// Gap is the time from the last write before the Lease was lost or released to
	// the first write after it was won again. It is nil if either is missing.
	Gap *Seconds `json:"handoverGapSeconds"`
	// Writes counts the judged writes of all replicas, and Rejected those of them that the
	// server answered with an error. Unjudged counts Events, reviews, dry runs and the like.
	Writes            int `json:"writes"`
	Rejected          int `json:"writesRejected"`
	Unjudged          int `json:"writesNotJudged"`
	WithoutLease      int `json:"writesWithoutLease"`
	InFlightAtRelease int `json:"writesInFlightAtRelease"`
	FromStaleCache    int `json:"writesFromStaleCache"`
	// Exit says how the first leader ended. ExitCode is nil unless it exited by itself.
	Exit     string `json:"exit"`
	ExitCode *int   `json:"exitCode"`

	Findings []Finding `json:"findings"`
	// Notes are worth knowing, but do not fail the drill.
	Notes []string `json:"notes"`
	// Marked has the writes whose class is not [Proper], in order.
	Marked   []Write  `json:"markedWrites"`
	Timeline Timeline `json:"-"`
}

// A Finding is something that the operator did wrong.
type Finding struct {
	Kind string `json:"kind"`
	What string `json:"what"`
	Why  string `json:"why"`
	Fix  string `json:"fix"`
}

// A Class says what the judge made of a write.
type Class string

// The classes of writes. The first three make a finding.
const (
	// WithoutLease is a write that was sent by a replica that held no live Lease.
	WithoutLease Class = "without-lease"
	// InFlightAtRelease is a write that had no answer when its sender released the Lease.
	InFlightAtRelease Class = "in-flight-at-release"
	// FromStaleCache is a new leader's write that rests on data older than its predecessor's.
	FromStaleCache Class = "stale-cache"
	// OnTheWire is a write that was sent under the Lease, and answered after its loss.
	OnTheWire Class = "on-the-wire"
	// AtWaking is a write that a frozen process may have begun to send before it froze.
	AtWaking Class = "at-waking"
	// AtStart is a write that a replica made while it started, before it ever led.
	AtStart Class = "at-start"
	// Proper is any other write.
	Proper Class = "proper"
)

// Bad reports whether writes of this class make a finding.
func (c Class) Bad() bool { return c == WithoutLease || c == InFlightAtRelease || c == FromStaleCache }

// A Write is one write of the operator.
type Write struct {
	Replica string `json:"replica"`
	// Request is the verb, the resource and the object's name.
	Request string  `json:"request"`
	Class   Class   `json:"class"`
	Sent    Seconds `json:"sentSeconds"`
	// Answered is nil, and Status is 0, if the server did not answer.
	Answered *Seconds `json:"answeredSeconds"`
	Status   int      `json:"status"`
}

// Accepted reports whether the server answered with success.
func (w Write) Accepted() bool { return w.Status/100 == 2 }

// A Timeline is what happened when. Its times count from the start of the fault.
type Timeline struct {
	From, Until Seconds
	// Faulted is false if the drill gave up before its fault. Times then count from
	// the start of the first replica.
	Faulted bool
	Lanes   []Lane
}

// A Lane is one replica's part of a timeline.
type Lane struct {
	Replica string
	Life    Span
	Terms   []Span
	// Fault is nil unless a lasting fault hit this replica.
	Fault   *Span
	Signals []Span
	Writes  []Write
}

// A Span is a period, or a moment, with a few words about it.
type Span struct {
	From, Until Seconds
	Label       string
}

// Seconds is a duration that JSON shows as a number of seconds.
type Seconds time.Duration

// MarshalJSON rounds to milliseconds.
func (s Seconds) MarshalJSON() ([]byte, error) {
	return json.Marshal(float64(time.Duration(s).Round(time.Millisecond).Milliseconds()) / 1000)
}

func (s Seconds) String() string { return plain.Duration(time.Duration(s)) }
