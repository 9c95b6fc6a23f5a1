package election

import (
	"slices"
	"time"
)

// A process that has restarted in place knows, from its state directory, the identities
// of the dead processes before it. If a lock still names one of them, the process frees
// that lock for everyone, whether or not it is campaigning yet. It takes two steps:
//
//  1. At once, it shortens the dead holder's claim to one second. Every kind of standby
//     honours that, so the lock becomes free even if this process crashes again.
//  2. After the quiet period, it releases the lock.
//
// It then lets the standbys try first, because they have warm caches and have not just
// crashed.

// RestartHeadStart is how long a restarted process leaves the Lease that it has freed to
// the standbys. One that watches needs a single write. The time is short because every
// restart without a standby waits for it.
const RestartHeadStart = 250 * time.Millisecond

// shortenedDuration is the least that a lock can store. It exceeds the quiet period.
const shortenedDuration = time.Second

// Dead lists the identities that the state directory proves to be dead.
type Dead struct {
	Identities []string
	// ProvedAt is a time at which all their processes had exited.
	ProvedAt time.Time
}

func (d Dead) has(identity string) bool {
	return identity != "" && slices.Contains(d.Identities, identity)
}

// FreeingLocks reports whether a lock may still have to be freed for a dead process.
func (c *Candidate) FreeingLocks() bool {
	return len(c.ids.dead.Identities) > 0 && c.findLock(func(l *Lock) bool { return !l.view.Known || l.mustBeFreed() }) != nil
}

// mustBeFreed reports whether the lock names a dead process, and is ours to free. It is
// not if someone else may be leading, as after the restore of an old copy.
func (l *Lock) mustBeFreed() bool {
	return l.ids.dead.has(l.view.Holder) && l.view.PossibleLeader == l.view.Holder && l.view.Pinned == "" && l.view.Unusable == nil
}

// FreeingAt returns when a lock that names a dead process is to be released.
func (l *Lock) FreeingAt() (at time.Time, ok bool) {
	return l.ids.dead.ProvedAt.Add(UncertainWriteWait), l.mustBeFreed()
}

// freeingVerb is the next step in freeing a lock that names a dead process.
func (l *Lock) freeingVerb(now time.Time) Verb {
	switch at, _ := l.FreeingAt(); {
	case !now.Before(at):
		return Release
	case l.view.Duration != shortenedDuration:
		return Shorten
	default:
		return Read
	}
}

// freeingNote marks the holder as dead. It keeps the holder's container, or a standby
// that has the kubelet's report would lose its proof.
func (l *Lock) freeingNote() Note {
	note := Note{Holder: l.view.Holder, Dead: true}
	if l.view.Note.Holder == note.Holder {
		note.Container = l.view.Note.Container
	}
	return note
}
