package election

import (
	"slices"
	"time"
)

// maxIdentities bounds each list of identities. Forgetting one is safe: a lock
// that names it then has to expire.
const maxIdentities = 256

// identities is what a candidate knows about the names that can appear in a lock.
type identities struct {
	// current belongs to the latest campaign, and to its term if it won.
	current string
	// unreleased belong to earlier campaigns whose release had not finished when
	// the next campaign began. The next release covers them too.
	unreleased []string
	// ended will never admit another of the program's writes, although a write of
	// theirs to the lock may still land. They belong to this process's earlier campaigns.
	ended []string
	// dead are proved dead by the state directory. exit is the latest proof from a kubelet.
	dead Dead
	exit exit
}

func (ids *identities) markEnded(identity string) {
	if !ids.hasEnded(identity) {
		ids.ended = appendBounded(ids.ended, identity)
	}
}

func (ids *identities) hasEnded(identity string) bool { return slices.Contains(ids.ended, identity) }

// provedDeadAt returns when we learned that the process with this identity had exited.
func (ids *identities) provedDeadAt(identity string) (at time.Time, ok bool) {
	if ids.dead.has(identity) {
		return ids.dead.ProvedAt, true
	}
	return ids.exit.reportedAt, identity != "" && identity == ids.exit.holder
}

// isOurs reports whether a lock that names holder is this candidate's to
// release.
func (ids *identities) isOurs(holder string) bool {
	return holder != "" && (holder == ids.current || slices.Contains(ids.unreleased, holder))
}

func appendBounded(list []string, identity string) []string {
	list = append(list, identity)
	return list[max(0, len(list)-maxIdentities):]
}
