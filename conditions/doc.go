// Package conditions retries work that fails, and reports the outcome as the
// status conditions Available, Progressing and Degraded.
//
// It sorts errors into three kinds:
//
//   - A transient error is a conflict, an AlreadyExists (which a stale cache
//     causes), a timeout, a 429, an unavailable server, a broken connection, or
//     an error from etcd. The work is retried for about ten seconds, and the
//     operator is reported as Degraded only if it still fails.
//   - An interruption is a cancelled context, or a write that the guard refused.
//     It does not show whether the work would have succeeded, so it changes no
//     condition.
//   - Any other error is permanent, and sets Degraded immediately.
//
// Each part of an [errors.Join] or an Aggregate is classified separately.
//
// The package sends no requests, so you can store the conditions anywhere.
package conditions
