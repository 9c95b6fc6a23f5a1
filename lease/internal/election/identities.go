package election

import "slices"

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
	// theirs to the lock may still land. They belong to dead processes, and to this
	// process's earlier campaigns.
	ended []string
	// dead are those of ended that belong to dead processes.
	dead []string
}

func (ids *identities) markEnded(identity string) {
	if !ids.hasEnded(identity) {
		ids.ended = appendBounded(ids.ended, identity)
	}
}

func (ids *identities) hasEnded(identity string) bool { return slices.Contains(ids.ended, identity) }

// isOurs reports whether a lock that names holder is this candidate's to
// release.
func (ids *identities) isOurs(holder string) bool {
	return holder != "" && (holder == ids.current || slices.Contains(ids.unreleased, holder))
}

func appendBounded(list []string, identity string) []string {
	list = append(list, identity)
	return list[max(0, len(list)-maxIdentities):]
}
