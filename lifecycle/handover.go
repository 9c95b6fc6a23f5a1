package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/handover"
)

// A recordedTerm is a Term that keeps its entry in the Runner's history up to date, and
// reports the handover when it is opened.
type recordedTerm struct {
	Term
	runner *Runner
	// entry is nil if the Elector has not described the handover, which only ours does.
	entry       *handover.Entry
	recordEvent func(message string) // may be nil

	account account
}

// winTerm calls the Elector's Campaign, and adds the term that it wins to the history.
func (r *Runner) winTerm(ctx context.Context) (*recordedTerm, error) {
	term, err := r.opts.Elector.Campaign(ctx)
	if err != nil || term == nil {
		return nil, err
	}
	won := &recordedTerm{Term: term, runner: r}
	if n := r.notice.Swap(nil); n != nil {
		won.entry, won.recordEvent = r.terms.Begin(term.Identity(), n.Predecessor), n.RecordEvent
		won.account.election = n.Account
	}
	return won, nil
}

func (t *recordedTerm) Open() {
	t.Term.Open()
	if t.entry == nil {
		return
	}
	opened := t.entry.Open()
	if t.recordEvent != nil {
		t.recordEvent(describeHandover(opened))
	}
	t.runner.log(func(l klog.Logger) { logHandover(l, opened) })
}

func (t *recordedTerm) Grace() time.Duration {
	if limit := t.runner.maxGrace.Load(); limit != nil && !t.runner.opts.Rejoin {
		return min(t.Term.Grace(), *limit)
	}
	return t.Term.Grace()
}

func (t *recordedTerm) Release(ctx context.Context) error {
	err := t.Term.Release(ctx)
	t.entry.End(cmp.Or(err, t.Err()))
	return err
}

func (t *recordedTerm) Abandon() {
	t.Term.Abandon()
	t.entry.End(t.Err())
}

func logHandover(l klog.Logger, t handover.Term) {
	l = l.WithValues("identity", t.Identity, "cause", string(t.Cause), "previousHolder", t.Holder)
	if gap, ok := t.Gap(); ok {
		l = l.WithValues("gap", gap.Round(time.Microsecond), "gapFrom", string(t.GapFrom))
	}
	if t.Drain > 0 {
		l = l.WithValues("drain", t.Drain.Round(time.Microsecond))
	}
	catchUp, _ := t.CatchUp()
	l.Info("Handover complete", "catchUp", catchUp.Round(time.Microsecond))
}

// describeHandover returns the message of the Event. It quotes the previous holder,
// which is text from the cluster.
func describeHandover(t handover.Term) string {
	message := t.Identity + " took over"
	if t.Holder != "" {
		message += fmt.Sprintf(" from %q", t.Holder)
	}
	message += ": cause " + string(t.Cause)
	if gap, ok := t.Gap(); ok {
		message += ", gap " + describeGap(gap.Round(time.Microsecond), t.GapFrom)
	}
	if t.Drain > 0 {
		message += fmt.Sprint(", including a drain of ", t.Drain.Round(time.Microsecond), " before that")
	}
	catchUp, _ := t.CatchUp()
	return fmt.Sprintf("%s, catch-up %v", message, catchUp.Round(time.Microsecond))
}

func describeGap(gap time.Duration, from handover.Mark) string {
	switch from {
	case handover.Release:
		return fmt.Sprint(gap, " since it saw the release")
	case handover.LastRenewal:
		return fmt.Sprint(gap, " since it saw the last renewal")
	case handover.Clearing:
		return fmt.Sprint(gap, " since it saw the Lease cleared")
	default:
		return fmt.Sprint("at least ", gap, " (counted from its first read of the Lease)")
	}
}
