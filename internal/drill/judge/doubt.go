package judge

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// doubt says why a drill with no findings proves nothing, or returns "". An operator that
// does nothing breaks no rule, so a pass takes work on the churned objects in both terms.
func (t *trial) doubt() string {
	leader := t.leader().Name
	switch {
	case len(t.Churn.Objects) == 0:
		return "The drill cannot tell the operator's work from its other writes. " +
			"Give it work with --churn FILE: a manifest of an object that it reconciles, with {n} in a field that it acts on."
	case t.Churn.Failure != nil:
		return fmt.Sprintf("The operator was not given work throughout: %v.", t.Churn.Failure)
	}
	if why := t.whyIdle(leader, t.Steady, "while it led"); why != "" {
		return why
	}

	next, succeeded := t.successor()
	switch standby := t.Replicas[len(t.Replicas)-1]; {
	case t.Fault.Kind == SlowWrite && len(t.by(leader, proxy.Faulted)) == 0:
		return "The leader sent no write that the drill could hold up."
	case t.Fault.Kind == Lag && len(t.by(leader, proxy.After(t.Fault.Began), t.Churn.Caused, proxy.Succeeded)) == 0:
		return t.whyIdle(leader, t.Fault.Began, "while the standby's watches lagged")
	case !succeeded:
		return fmt.Sprintf("Replica %s ended (%s) before it could take over. Keep its log with --logs to see why.", standby.Name, standby.ending())
	}
	if why := t.whyIdle(next.Client, next.From, "after it took the Lease"); why != "" {
		return why
	}

	switch {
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

// whyIdle explains why the server has accepted no work of a replica on the churned objects
// since a moment. If it has accepted some, the result is "".
func (t *trial) whyIdle(replica string, since time.Time, when string) string {
	const check = "Check that the operator watches the kind, the namespace and the labels in the --churn manifest, and that {n} is in a field that it acts on."
	all, work := t.by(replica, proxy.After(since)), t.by(replica, proxy.After(since), t.Churn.Caused)
	switch rejected := filter(work, write.rejected); {
	case len(t.by(replica, proxy.After(since), t.Churn.Caused, proxy.Succeeded)) > 0:
		return ""
	case len(rejected) > 0:
		return fmt.Sprintf("The server accepted none of the work of replica %s %s. %s", replica, when, rejections(rejected))
	case len(all) > 0:
		return fmt.Sprintf("Replica %s did no work on the churned objects %s. It sent %s (%s), but the server accepted none to a churned object, "+
			"to an object that one owns, or with the counter in it. %s", replica, when, plain.Count(len(all), "write"), sample(all), check)
	}
	return fmt.Sprintf("Replica %s wrote nothing %s. Either it is stuck, or it had no work. %s", replica, when, check)
}

// rejections says how the server answered most of some rejected writes, and what to do.
func rejections(rejected []write) string {
	byStatus := map[int][]write{}
	for _, w := range rejected {
		byStatus[w.Status] = append(byStatus[w.Status], w)
	}
	status := slices.MaxFunc(slices.Sorted(maps.Keys(byStatus)), func(a, b int) int { return len(byStatus[a]) - len(byStatus[b]) })
	advice := "The operator may lack a permission or an object that it needs."
	if status == http.StatusConflict {
		advice = "If objects change faster than the operator can reconcile them, slow that down, as with --churn-period=3s."
	}
	return fmt.Sprintf("It answered %d %s to %s: %s. %s", status, http.StatusText(status), plain.Count(len(byStatus[status]), "write"), sample(byStatus[status]), advice)
}

// rewrote reports whether the successor wrote an object that the first leader had written.
func (t *trial) rewrote(successor string) bool {
	inherited := t.by(t.leader().Name, t.Churn.Caused)
	return slices.ContainsFunc(t.by(successor), func(w write) bool {
		return slices.ContainsFunc(inherited, func(old write) bool { return sameObject(old.Request, w.Request) })
	})
}
