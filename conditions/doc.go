// Package conditions retries work that fails, and reports the outcome as the
// status conditions Available, Progressing and Degraded.
//
// It sorts errors into three kinds:
//
//   - A transient error is one that a healthy cluster returns now and then: a
//     conflict, an AlreadyExists (which a stale cache causes), a timeout, a 429,
//     a broken connection, a server error such as a failure of etcd or of a
//     webhook, or a 401 or RBAC denial (which a starting API server returns).
//     The work is retried for about ten seconds, and the operator is reported as
//     Degraded only if it still fails.
//   - An interruption is a cancelled context, or a write or a side effect that was refused.
//     It does not show whether the work would have succeeded, so it changes no
//     condition.
//   - Any other error is permanent, and sets Degraded immediately.
//
// Each part of an [errors.Join] or an Aggregate is classified separately.
//
// The package sends no requests, so you can store the conditions anywhere.
package conditions
