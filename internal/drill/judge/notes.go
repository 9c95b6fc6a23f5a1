package judge

import (
	"fmt"
	"slices"

	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// doubt says why a drill with no findings proves nothing, or returns "".
func (t *trial) doubt() string {
	leader := t.leader().Name
	wrote := func(client string, when proxy.Match) bool {
		return slices.ContainsFunc(t.writes, func(w write) bool { return w.Client == client && when(w.Request) })
	}
	next, succeeded := t.successor()
	switch standby := t.Replicas[len(t.Replicas)-1]; {
	case t.Fault.Began.IsZero() || !wrote(leader, proxy.After(t.Ready)):
		return "The leader wrote nothing while the drill watched, so there was nothing to judge. " + t.howToGiveWork()
	case t.Fault.Kind == SlowWrite && !wrote(leader, proxy.Faulted):
		return "The leader sent no write that the drill could hold up. " + t.howToGiveWork()
	case t.Fault.Kind == Lag && !wrote(leader, proxy.After(t.Fault.Began)):
		return "The leader wrote nothing while the standby's watches lagged. " + t.howToGiveWork()
	case !succeeded:
		return fmt.Sprintf("Replica %s ended (%s) before it could take over. Run the operator by itself to see why.", standby.Name, standby.ending())
	case !wrote(next.Client, proxy.After(next.From)):
		return fmt.Sprintf("Replica %s took the Lease but wrote nothing. Either it is stuck, or it had no work. %s", next.Client, t.howToGiveWork())
	case t.Fault.Kind == Lag && !t.rewrote(next.Client):
		return "The new leader wrote no object that the old one had written, so a stale cache could not show. " +
			"Put {n} in a value of the --churn manifest, and not in its name."
	case len(t.of(AtWaking)) > 0:
		return fmt.Sprintf("Replica %s sent %s at the moment it woke, and none later. A write that was on its way when the process froze looks the same, "+
			"and no operator can prevent that. Run the drill again: if the result repeats, the operator does not check the Lease before it writes.",
			leader, plain.Count(len(t.of(AtWaking)), "write"))
	}
	return ""
}

func (t *trial) howToGiveWork() string {
	if t.Churned {
		return "Check that the operator watches the kind, the namespace and the labels in the --churn manifest, and that {n} is in a field that it acts on."
	}
	return "Give it work with --churn FILE: a manifest of an object that it reconciles, with {n} in a field that it acts on."
}

func (t *trial) notes() []string {
	notes := []string{}
	add := func(format string, args ...any) { notes = append(notes, fmt.Sprintf(format, args...)) }
	leader := t.leader()
	if early := t.of(AtStart); len(early) > 0 {
		add("The replicas sent %s as they started, before they led: %s. Make sure that any replica may do that at any time.",
			plain.Count(len(early), "write"), sample(early))
	}
	if late := t.of(OnTheWire); len(late) > 0 {
		add("The Lease ran out with %s already on the wire, which is not a finding, since a write cannot be called back: %s.",
			plain.Count(len(late), "write"), sample(late))
	}
	if len(t.writes) > 0 && !slices.ContainsFunc(t.writes, func(w write) bool { return proxy.Succeeded(w.Request) }) {
		add("The server accepted none of the operator's writes, so it may lack a permission or an object that it needs: %s.", sample(t.writes))
	}

	terms := filter(t.Signals, func(s Signal) bool { return s.Name == Term })
	if len(terms) == 0 || t.Overdue > 0 || leader.Exited.IsZero() {
		return notes
	}
	if len(terms) > 1 {
		add("Replica %s exited %s after the second TERM.", leader.Name, plain.Duration(leader.Exited.Sub(terms[1].At)))
		return notes
	}
	if leader.ExitCode < 0 {
		add("Replica %s does not handle TERM, so it stops in the middle of whatever it is doing.", leader.Name)
	}
	if last, _ := t.lastHolding(leader.Name, leader.Exited); last.Ending == history.Expired {
		add("Replica %s exited without releasing the Lease. That is safe, but the next leader has to wait until it expires.", leader.Name)
	}
	return notes
}

func sample(writes []write) string {
	if len(writes) > 1 {
		return describe(writes[0].Request) + ", among others"
	}
	return describe(writes[0].Request)
}

// rewrote reports whether the successor wrote an object that the first leader had written.
func (t *trial) rewrote(successor string) bool {
	inherited := filter(t.writes, func(w write) bool { return w.Client == t.leader().Name })
	return slices.ContainsFunc(t.writes, func(w write) bool {
		return w.Client == successor && slices.ContainsFunc(inherited, func(old write) bool { return sameObject(old.Request, w.Request) })
	})
}
