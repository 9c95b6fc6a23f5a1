// Package election decides who may write. It makes every decision that the
// safety of the leader election depends on. It does no I/O, reads no clock and
// starts no goroutine: its caller tells it the time and what the API server
// said, and asks it what to send. It is not safe for concurrent use.
//
// # The problem
//
// Several replicas want to write to the cluster, and only one may at a time.
// They share nothing but an object on the API server, the lock. Any request can
// be delayed or lost, or be applied without its sender hearing so. A replica can
// freeze or crash at any moment, and replicas disagree on the time of day.
//
// # The idea
//
// Holding the lock is a promise that runs out. The leader keeps renewing its
// claim, and stops writing when it has failed to renew for one renew deadline. A
// standby takes the lock when it has seen no renewal for one lease duration,
// which is longer. Each measures on its own monotonic clock, and nobody compares
// the timestamps in the lock with its own clock.
//
//	          sends a renewal                   stops writing
//	leader    |--------- renew deadline ---------|-- margin --|
//	standby      |---------------- lease duration ---------------|
//	             sees the renewal                                may take over
//
// # The invariant
//
// A term is one unbroken period in which a candidate holds the lock. It keeps an account
// of the work that it starts: writes to the API server, and side effects anywhere else.
// When a term begins, no earlier term can start more work, and each piece that an earlier
// term did start is known to have ended, or has had the time that the lock promised it.
// For a write that is its deadline, which the API server enforces. For other work it is
// what is left of the claim, as under an elector that never releases. If its process is
// proved dead, any work gets only [UncertainWriteWait].
//
// There are two exceptions. A program can choose to write without a term until it first
// wins ([Term.ContinueStandbyWrites]). And a candidate whose first sight of the lock is a
// missing object or an empty one takes it at once, as client-go does, although
// someone may just have deleted or emptied it under a leader. Nor can a candidate tell
// that an old copy has been restored if it never saw a later one.
//
// # Why it holds
//
//  1. Every write to the lock is a compare-and-swap on the state that its sender
//     last saw ([Lock.NewRequest]). So when two candidates try at once, only one
//     succeeds, and a takeover fails if a renewal has landed in the meantime.
//  2. A candidate holds the lock only once a write of its own is answered with
//     success, and only until one renew deadline after it sent that write
//     ([Lock.Succeeded]). Nobody can have seen the write before it was sent, so no
//     standby started counting earlier than the leader did.
//  3. A candidate tries to take the lock from another holder in three cases only
//     ([Lock.Free]): the claim has not changed for its lease duration, its holder
//     released it, or its holder is known never to write again. A release clears the
//     holder and sets [ReleasedDuration], or deletes a leader-for-life lock. A
//     candidate that has seen the lock before takes no other deletion or cleared
//     holder for a release. That includes a dead holder's shortened claim, which has
//     the same duration (see Record.isRelease). Nor does it trust a record that may be
//     an old copy ([View.Observe]).
//  4. Each piece of work must be admitted by the term, which checks the deadline at
//     that moment ([Candidate.Admit]). So it does not matter if a timer is late or a
//     loop ignores its context. A term that has ended never resumes. A write is given a
//     deadline before the end of our claim, and no later claim ends sooner than an earlier
//     one (Lock.setDuration). A write that needs more time waits for a longer claim.
//  5. A leader releases the lock only after it has stopped admitting work, and all of
//     that has finished ([Term.TryRelease]). The [Outcome] of each piece says whether the
//     release must first wait out a quiet period, or must not happen at all. The release
//     says that this was done ([Farewell]). After one that does not, the standby waits.
//  6. A term that is lost or abandoned may leave work in flight. Other replicas wait
//     for the claim to expire, by 3. The same process could take its own lock back at
//     once, so it starts a quiet period that is just as long. In a quiet period it neither
//     begins a term nor releases a lock ([Term.Abandon]).
//  7. Each campaign has a new identity, so a late answer or a late write from one
//     campaign cannot be mistaken for part of the next ([Candidate.Campaign]).
//
// This assumes that the API server's compare-and-swap and its timeouts work. The slack
// between a write's deadline and the end of the claim has to cover the drift between two
// clocks, and the time from the write's admission until the server starts its timer. A
// freeze in between counts too.
//
// Nothing above depends on when requests are sent, or how often. Package pacing
// decides that, and a mistake there can cost a term but cannot add a writer.
//
// # A holder that is dead
//
// A process that has exited never writes again, so its claim need only last for a quiet
// period from the moment when a candidate learns of that ([Lock.MayTryAt]). There are two
// proofs. A restarted process has one from its state directory, and frees the locks for
// everyone (restart.go). A standby has one when the kubelet reports that the holder's
// container has exited. kubelet.go gives that argument, which does compare times of day,
// but only those from one node.
//
// # Two locks
//
// During a migration, a candidate also needs the legacy lock that older releases
// use. The rules above apply to each lock, and a term lasts only while both are
// held. Every candidate takes the Lease first, and a term releases it last, so that
// two candidates do not end up with one lock each ([Candidate.Advance]).
//
// # Leaving nothing behind
//
// A write to the lock that got no answer may still land, and would then leave
// the lock with a process that has exited. That is safe, but the successor would
// wait a whole lease duration. So releasing a lock includes changing it in a way
// that makes any such write conflict ([Lock.NeedsRelease]).
//
// Read candidate.go, term.go and account.go first, then lock.go and view.go.
package election
