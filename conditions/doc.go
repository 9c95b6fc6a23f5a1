// Package conditions retries before it degrades, and reports the outcome as the
// conditions Available, Progressing and Degraded.
//
// An error is one of three kinds.
//
//   - Transient: a conflict, an AlreadyExists (which a stale cache causes), a
//     timeout, a 429, an unavailable server, a broken connection, or an error
//     from etcd. The work is retried for about ten seconds, and degrades only if
//     it still fails.
//   - An interruption: a cancelled context or a write that the guard refused.
//     It says nothing about the work, and changes no condition.
//   - Anything else degrades at once.
//
// The parts of an [errors.Join] or an Aggregate are judged one by one.
//
// The package sends no requests, so the conditions may be stored anywhere.
package conditions
