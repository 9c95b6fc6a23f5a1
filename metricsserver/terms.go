package metricsserver

import (
	"time"

	"github.com/stepdown/stepdown/internal/handover"
)

// A termView is one of this process's recent terms on /debug/lifecycle. Gap and CatchUp
// are nil if the guard has not opened, and Ended is zero while the term lasts.
type termView struct {
	Identity       string         `json:"identity"`
	Won            time.Time      `json:"won"`
	Cause          handover.Cause `json:"cause"`
	PreviousHolder string         `json:"previousHolder,omitempty"`
	Gap            *seconds       `json:"gapSeconds,omitempty"`
	GapFrom        handover.Mark  `json:"gapFrom,omitempty"`
	CatchUp        *seconds       `json:"catchUpSeconds,omitempty"`
	Ended          time.Time      `json:"ended,omitzero"`
	Outcome        string         `json:"outcome,omitempty"`
}

func newTermView(t handover.Term, show detailer) termView {
	view := termView{Identity: t.Identity, Won: t.Won.UTC(), Cause: t.Cause, PreviousHolder: t.Holder, Ended: t.Ended.UTC(), Outcome: show.err(t.Outcome)}
	if gap, ok := t.Gap(); ok {
		view.Gap, view.GapFrom = new(seconds(gap.Seconds())), t.GapFrom
	}
	if catchUp, ok := t.CatchUp(); ok {
		view.CatchUp = new(seconds(catchUp.Seconds()))
	}
	return view
}

func (t termView) cells() []string {
	var gap, catchUp, ended string
	if t.Gap != nil {
		gap = t.Gap.String() + " from " + string(t.GapFrom)
	}
	if t.CatchUp != nil {
		catchUp = t.CatchUp.String()
	}
	if !t.Ended.IsZero() {
		ended = t.Ended.Format(time.RFC3339)
	}
	return []string{t.Identity, t.Won.Format(time.RFC3339), string(t.Cause), t.PreviousHolder, gap, catchUp, ended, t.Outcome}
}
