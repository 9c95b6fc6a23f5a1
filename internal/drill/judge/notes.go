package judge

import (
	"fmt"

	"github.com/stepdown/stepdown/internal/drill/plain"
)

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
	// A few conflicts are normal.
	if rejected := filter(t.writes, write.rejected); 2*len(rejected) > len(t.writes) {
		add("The server rejected most of the operator's writes. %s", rejections(rejected))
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
	if last, _ := t.lastHolding(leader.Name, leader.Exited); last.Ending == Expired {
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
