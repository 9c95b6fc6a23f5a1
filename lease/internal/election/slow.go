package election

import (
	"net/http"
	"time"
)

// A write's deadline must come before our claim expires, which at the default timings
// leaves it about 12 s. Some writes need longer: two dead webhooks cost 20 s. So once a
// write has run out of time, we lengthen the claim before we admit the next, until the
// claim covers the server's own limit.
//
// A long claim also delays the takeover after a crash. That is why it is made only on
// evidence, and shrinks again as soon as the writes that it covers have had their time.

const (
	// slowPeriod is how long all writes are expected to be slow after one was.
	slowPeriod = 2 * time.Minute

	// maxSlowTargets bounds the memory of targets. Forgetting one costs its caller a retry.
	maxSlowTargets = 1000

	// claimStep is added to each lengthening, so that it serves for more than one write.
	claimStep = 5 * time.Second
)

// slowWrites is what a candidate knows about writes that need a longer claim.
type slowWrites struct {
	until time.Time
	// targets are remembered until a write to them is quick. A caller that tries again
	// only once an hour would otherwise fail every time.
	targets map[string]bool
}

// NoteWriteTime is called when a write to target has ended. status is that of its answer,
// or zero if it got none.
func (k *Ticket) NoteWriteTime(now time.Time, target string, status int) {
	// A lost connection says nothing about how long the server needs. But the server itself
	// resets a request whose handler begins to answer just as the time runs out.
	if late := now.Sub(k.Deadline); status == 0 && (late < 0 || late > k.term.candidate.timings.deadlineSlack()) {
		return
	}
	c := k.term.candidate
	// A write is slow if it has used all of its time, or more than it could have had
	// without a longer claim. If the caller chose a short deadline, that does not count.
	took, usual := now.Sub(k.admitted), c.timings.LeaseDuration-c.timings.deadlineSlack()
	if status == http.StatusTooManyRequests {
		// Priority and fairness lets a request queue for only a quarter of its timeout. Each
		// retry joins the queue at its end, so without more time none would get through.
		took *= 4
	}
	switch {
	case took >= min(usual, k.granted):
		c.slow.until = now.Add(slowPeriod)
		if len(c.slow.targets) >= maxSlowTargets || c.slow.targets == nil {
			c.slow.targets = map[string]bool{}
		}
		c.slow.targets[target] = true
	case !now.Before(c.slow.until):
		delete(c.slow.targets, target)
	}
}

// LengthenFor reports whether a write to target has to wait for a longer claim, and if
// so asks for one. Call it again after each change, until it returns false.
func (c *Candidate) LengthenFor(now time.Time, target string) (mustWait bool) {
	if !now.Before(c.slow.until) && !c.slow.targets[target] || c.refusal(now) != nil {
		return false
	}
	if !c.latestWriteDeadline().Before(now.Add(MaxWriteTime)) {
		return false
	}
	for _, l := range c.locks {
		if needed := now.Add(MaxWriteTime + c.timings.deadlineSlack()); l.wanted.Before(needed) {
			l.wanted = needed.Add(claimStep)
		}
	}
	return true
}
