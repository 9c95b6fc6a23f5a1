// Package names holds the names that several packages must agree on: the phases
// of a process, the roles of its goroutines, and the goroutine names that the
// library uses itself. All of them appear in logs and metrics, so they must not
// change.
package names

// A Phase says where a process is in its life.
type Phase string

// The phases, in the order in which a leader goes through them.
const (
	PhaseStarting   Phase = "starting"
	PhaseStandby    Phase = "standby"
	PhaseCatchingUp Phase = "catching-up"
	PhaseLeading    Phase = "leading"
	PhaseStopping   Phase = "stopping"
	PhaseStopped    Phase = "stopped"
)

// Phases returns every phase.
func Phases() []Phase {
	return []Phase{PhaseStarting, PhaseStandby, PhaseCatchingUp, PhaseLeading, PhaseStopping, PhaseStopped}
}

// A Role decides when a goroutine starts and stops.
type Role string

// The roles, in the order in which they start.
const (
	RoleServer     Role = "server"
	RoleCache      Role = "cache"
	RoleBackground Role = "background"
	RoleGroup      Role = "group"
	RoleCatchUp    Role = "catch-up"
	RoleInit       Role = "leader-init"
	RoleWrite      Role = "write-loop"
)

// Roles returns every role.
func Roles() []Role {
	return []Role{RoleServer, RoleCache, RoleBackground, RoleGroup, RoleCatchUp, RoleInit, RoleWrite}
}

// The pprof labels that hold a goroutine's name and its role.
const (
	GoroutineLabel = "goroutine"
	RoleLabel      = "role"
)

// The names of the library's own goroutines.
const (
	// Elector runs the campaign.
	Elector = "elector"

	// EventRecorder sends the queued Events at shutdown.
	EventRecorder = "event-recorder"

	// Metrics serves metrics, probes and debug pages.
	Metrics = "metrics"

	// RestartOnChange watches the files whose change restarts the process.
	RestartOnChange = "restart-on-change"
)

// The names of the library's own goroutines in each group.
const (
	Condition = "condition"
	Setup     = "setup"
)

// Reserved returns the names of the library's own goroutines. Code that makes up
// goroutine names must avoid them.
func Reserved() []string {
	return []string{Elector, EventRecorder, Metrics, RestartOnChange}
}
