package lifecycle

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/stepdown/stepdown/internal/names"
)

// A groupState is a phase of the process, or one of two that only a group has.
//
//	waiting → starting → standby ⇄ catching-up → leading
//	   ↑         ↓          ↓                       ↓
//	   └────── failed    stopping ←─────────────────┘
type groupState string

const (
	stateWaiting    groupState = "waiting"
	stateFailed     groupState = "failed"
	stateStarting              = groupState(names.PhaseStarting)
	stateStandby               = groupState(names.PhaseStandby)
	stateCatchingUp            = groupState(names.PhaseCatchingUp)
	stateLeading               = groupState(names.PhaseLeading)
	stateStopping              = groupState(names.PhaseStopping)
	stateStopped               = groupState(names.PhaseStopped)
)

// GroupStatus describes one group in a [Status].
type GroupStatus struct {
	// Name is the name that was passed to [Runner.Group].
	Name string

	// State is waiting, starting, failed, standby, catching-up, leading or stopping.
	State string

	// WaitingFor is what the group needs in order to leave that state: condition,
	// setup, caches, lease, catch-up, leader-init, goroutines or writes. It is empty
	// while the group's write loops run.
	WaitingFor string

	// Reason has the details, such as the condition's last report or the names of the
	// goroutines. It may be nil.
	Reason error
}

// groupStatuses returns the groups, sorted by name, and the failures that keep the
// process unready. r.mu must be held.
func (r *Runner) groupStatuses() (groups []GroupStatus, unready error) {
	members := map[*supervisor][]*goroutine{}
	for _, g := range r.running {
		if s := g.stage.group.supervisor; s != nil {
			members[s] = append(members[s], g)
		}
	}
	for _, s := range r.groups {
		groups = append(groups, s.status(members[s]))
	}
	slices.SortFunc(groups, func(a, b GroupStatus) int { return cmp.Compare(a.Name, b.Name) })
	for _, group := range groups {
		if err := r.groups[group.Name].unready; err != nil {
			unready = errors.Join(unready, fmt.Errorf("group %s: %w", group.Name, err))
		}
	}
	return groups, unready
}

func (s *supervisor) status(goroutines []*goroutine) GroupStatus {
	slices.SortFunc(goroutines, func(a, b *goroutine) int { return cmp.Compare(a.name, b.name) })
	var cancelled []string
	var pending []error
	var pendingRole names.Role
	for _, g := range goroutines {
		if g.stage.ctx.Err() != nil {
			cancelled = append(cancelled, g.name)
		} else if !g.isReady {
			pending, pendingRole = append(pending, fmt.Errorf("%s: %w", g.name, cmp.Or(g.problem, errNotReady))), g.role
		}
	}

	status := GroupStatus{Name: s.name, State: string(s.state), Reason: cmp.Or(errors.Join(pending...), s.reason)}
	switch {
	case len(cancelled) > 0:
		status.State, status.WaitingFor = string(stateStopping), "goroutines"
		status.Reason = errors.New(strings.Join(truncateNames(cancelled), ", "))
	case s.state == stateStopping:
		status.WaitingFor = "writes"
	case s.state == stateStopped, s.runner.phase == names.PhaseStopping:
		status.State, status.WaitingFor = string(stateStopping), "goroutines"
	case s.state == stateWaiting:
		status.WaitingFor = "condition"
	case s.state == stateFailed, pendingRole == names.RoleGroup:
		status.WaitingFor = "setup"
	case s.state == stateStarting:
		status.WaitingFor = "caches"
	case s.state == stateStandby:
		status.WaitingFor = "lease"
	case pendingRole == names.RoleInit, s.state == stateCatchingUp && pending == nil && s.runner.phase == names.PhaseLeading:
		status.WaitingFor = "leader-init"
	case s.state == stateCatchingUp:
		status.WaitingFor = "catch-up"
	}
	return status
}
