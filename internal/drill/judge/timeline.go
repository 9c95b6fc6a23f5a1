package judge

import (
	"cmp"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// offset returns a moment's place on the timeline.
func (t *trial) offset(at time.Time) Seconds {
	return Seconds(at.Sub(cmp.Or(t.Fault.Began, t.leader().Started)))
}

func (t *trial) export(w write) Write {
	exported := Write{Replica: w.Client, Request: describe(w.Request), Class: w.class, Sent: t.offset(w.Arrived), Status: w.Status}
	if proxy.Answered(w.Request) {
		exported.Answered = new(t.offset(w.Answered))
	}
	return exported
}

func (t *trial) timeline() Timeline {
	line := Timeline{From: t.offset(t.leader().Started), Until: t.offset(t.End), Faulted: !t.Fault.Began.IsZero()}
	span := func(from, until time.Time, label string) Span {
		return Span{From: t.offset(from), Until: min(t.offset(cmp.Or(until, t.End)), line.Until), Label: label}
	}
	for i, r := range t.Replicas {
		lane := Lane{Replica: r.Name, Life: span(r.Started, r.Exited, "")}
		if !r.Exited.IsZero() {
			lane.Life.Label = r.ending()
		}
		for _, h := range filter(t.holdings, func(h Holding) bool { return h.Client == r.Name }) {
			label := map[Ending]string{Expired: "expired", Released: "released", Taken: "taken"}[h.Ending]
			if h.Until.After(t.End) {
				label = ""
			}
			lane.Terms = append(lane.Terms, span(h.From, h.Until, label))
		}
		if t.Fault.hits(i == 0) {
			lane.Fault = new(span(t.Fault.Began, t.Fault.Ended, string(t.Fault.Kind)))
		}
		for _, w := range t.by(r.Name) {
			lane.Writes = append(lane.Writes, t.export(w))
		}
		line.Lanes = append(line.Lanes, lane)
	}
	for _, s := range t.Signals {
		line.Lanes[0].Signals = append(line.Lanes[0].Signals, span(s.At, s.At, s.Name))
	}
	return line
}

// hits reports whether the fault is a lasting one for the first leader, or else for a standby.
func (f Fault) hits(leader bool) bool {
	switch f.Kind {
	case SignalOnly:
		return false
	case Outage:
		return true
	case Lag:
		return !leader
	default:
		return leader
	}
}
