package conditions

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

// The types of condition that a [Tracker] keeps.
const (
	// Available is True once a leader has reported, and failures never make it
	// False. An operator may set Available itself, with a different reason, and the
	// Tracker then does not change it.
	Available = "Available"

	// Progressing is True while work is being retried. It is also True during the
	// first pass of an operator that has never reported its conditions.
	Progressing = "Progressing"

	// Degraded is True while the work for some key has failed and has not succeeded
	// since. Its message lists the keys and their errors.
	Degraded = "Degraded"
)

const (
	reasonRunning    = "Running"
	reasonAsExpected = "AsExpected"
	reasonFirstPass  = "FirstPass"
	reasonRetrying   = "Retrying"
	reasonFailed     = "WorkFailed"
)

const (
	// Do retries a transient error this many times within this window without
	// changing any condition. A conflict caused by a slightly stale cache is
	// routine, and is not worth two status updates.
	maxQuickRetries  = 4
	quickRetryWindow = time.Second

	// degradeAfter is how long transient errors must last to set Degraded. It is
	// long enough for etcd to elect a new leader.
	degradeAfter = 10 * time.Second
)

// A Tracker records the latest outcome of the work for each key. The zero value
// is ready to use. It is safe for concurrent use, provided that two goroutines
// never work on the same key at once, which a work queue guarantees.
type Tracker struct {
	mu             sync.Mutex
	firstPassKeys  sets.Set[string]     // keys of the first pass that have no outcome yet
	transientSince map[string]time.Time // when each key's transient errors began
	failed         map[string]string    // why each key failed
	changed        chan struct{}

	// reportedDegraded is true once Apply has set Degraded in this term. A stored
	// Degraded is then ours to clear, and not the previous leader's.
	reportedDegraded bool
}

// lock locks t, and initializes it on first use.
func (t *Tracker) lock() {
	t.mu.Lock()
	if t.changed == nil {
		t.transientSince, t.failed, t.changed = map[string]time.Time{}, map[string]string{}, make(chan struct{}, 1)
	}
}

// Begin starts a term. It forgets all outcomes, and takes the keys of the first
// pass over the objects. Call it in leader init, when the caches have caught up.
//
// Until each of those keys has been through [Tracker.Do], a stored Degraded or
// Progressing that is True stays as the previous leader wrote it, because this
// leader may be about to hit the same problem.
func (t *Tracker) Begin(keys ...string) {
	t.lock()
	defer t.mu.Unlock()
	t.firstPassKeys, t.reportedDegraded = sets.New(keys...), false
	clear(t.transientSince)
	clear(t.failed)
	t.notify()
}

// Do calls work and records the outcome under key. As in [Retry], stop is the
// write loop's own context, and work receives the finishing context.
//
// Do retries for at most a second, so that one failing key does not tie up a
// worker. If it returns an error, call it again later, as a work queue does. A
// transient error sets Degraded once it has lasted for ten seconds. Success
// clears the key's failure, so work should return nil if the object no longer
// exists.
func (t *Tracker) Do(stop context.Context, key string, work func(context.Context) error) error {
	began := time.Now()
	return retry(stop, work, func(attempt int, c classification) bool {
		return t.record(key, c, attempt <= maxQuickRetries && time.Since(began) < quickRetryWindow)
	})
}

// record stores the outcome of one attempt, and reports whether Do should retry
// it right away. Do does not if this key has already failed, or if any key is
// already failing with transient errors.
func (t *Tracker) record(key string, c classification, canRetryQuickly bool) (retryNow bool) {
	t.lock()
	defer t.mu.Unlock()
	before := t.stateOf(key)

	// If there is a permanent error, leave the transient ones out of the message.
	// They would change it on every pass.
	causes := c.permanent
	since, retrying := t.transientSince[key]
	if len(causes) == 0 && retrying && time.Since(since) >= degradeAfter {
		causes = c.transient
	}
	switch {
	case len(causes) > 0:
		t.failed[key] = describeCauses(causes)
		delete(t.transientSince, key)
		t.firstPassKeys.Delete(key)
	case c.interrupted: // The attempt proved nothing.
	case len(c.transient) == 0: // The attempt succeeded.
		delete(t.failed, key)
		delete(t.transientSince, key)
		t.firstPassKeys.Delete(key)
	case retrying: // Keep the time of the first transient error.
	case canRetryQuickly && !before.failed && len(t.transientSince) == 0:
		return true
	default:
		t.transientSince[key] = time.Now()
	}

	if t.stateOf(key) != before {
		t.notify()
	}
	return false
}

// keyState is everything about one key that affects the conditions.
type keyState struct {
	firstPass, retrying, failed bool
	cause                       string
}

func (t *Tracker) stateOf(key string) keyState {
	cause, failed := t.failed[key]
	_, retrying := t.transientSince[key]
	return keyState{len(t.firstPassKeys) > 0, retrying && !failed, failed, cause}
}

func (t *Tracker) notify() {
	select {
	case t.changed <- struct{}{}:
	default:
	}
}

// Changed returns a channel that receives a value when the result of
// [Tracker.Apply] may have changed. Several changes may be merged into one value.
// Only one goroutine should receive from it.
func (t *Tracker) Changed() <-chan struct{} {
	t.lock()
	defer t.mu.Unlock()
	return t.changed
}

// Apply updates stored, and reports whether it changed and so needs to be
// written. Pass the conditions as they currently are in the cluster. A condition
// whose status does not change keeps its transition time, whoever wrote it, and
// conditions of other types are not touched. generation becomes the
// observedGeneration, and may be zero.
func (t *Tracker) Apply(stored *[]metav1.Condition, generation int64) (changed bool) {
	t.lock()
	defer t.mu.Unlock()
	set := func(conditionType string, status metav1.ConditionStatus, reason, message string) {
		changed = meta.SetStatusCondition(stored, metav1.Condition{
			Type: conditionType, Status: status, Reason: reason, Message: message, ObservedGeneration: generation,
		}) || changed
	}
	firstPass, failed := len(t.firstPassKeys) > 0, sets.KeySet(t.failed)
	retrying := sets.KeySet(t.transientSince).Difference(failed)

	if available := meta.FindStatusCondition(*stored, Available); available == nil || available.Reason == reasonRunning {
		set(Available, metav1.ConditionTrue, reasonRunning, "")
	}

	switch {
	case firstPass && meta.IsStatusConditionTrue(*stored, Progressing):
	case firstPass && meta.FindStatusCondition(*stored, Progressing) == nil:
		set(Progressing, metav1.ConditionTrue, reasonFirstPass, "")
	case len(retrying) > 0:
		set(Progressing, metav1.ConditionTrue, reasonRetrying, describeKeys(retrying, func(string) string { return "retrying" }))
	default:
		set(Progressing, metav1.ConditionFalse, reasonAsExpected, "")
	}

	switch {
	case firstPass && !t.reportedDegraded && meta.IsStatusConditionTrue(*stored, Degraded):
	case len(t.failed) > 0:
		t.reportedDegraded = true
		set(Degraded, metav1.ConditionTrue, reasonFailed, describeKeys(failed, func(key string) string { return t.failed[key] }))
	default:
		set(Degraded, metav1.ConditionFalse, reasonAsExpected, "")
	}
	return changed
}
