package conditions

import (
	"context"
	"sync"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

// The types of condition that a [Tracker] keeps.
const (
	// Available is True once a leader has reported. No failure makes it False.
	// An operator that knows better may set it under a reason of its own, and
	// the Tracker then leaves it alone.
	Available = "Available"

	// Progressing is True while work is being retried, and during the first
	// pass of an operator that has never reported.
	Progressing = "Progressing"

	// Degraded is True while any key's work has failed and not since succeeded.
	// Its message names the keys and their errors.
	Degraded = "Degraded"
)

const (
	reasonRunning    = "Running"
	reasonAsExpected = "AsExpected"
	reasonFirstPass  = "FirstPass"
	reasonRetrying   = "Retrying"
	reasonFailed     = "WorkFailed"
)

// quietAttempts may fail without showing. A conflict with a cache that is a
// moment behind is routine, and not worth two status writes.
const quietAttempts = 4

// A Tracker remembers how the work for each key last went. The zero value is
// ready for use by many goroutines, as long as no two work on one key at once,
// which a work queue ensures.
type Tracker struct {
	mu       sync.Mutex
	unseen   sets.Set[string]  // what is left of the first pass
	retrying sets.Set[string]  // never also in failed
	failed   map[string]string // key to cause
	changed  chan struct{}
}

// lock makes the zero value usable.
func (t *Tracker) lock() {
	t.mu.Lock()
	if t.changed == nil {
		t.retrying, t.failed, t.changed = sets.New[string](), map[string]string{}, make(chan struct{}, 1)
	}
}

// Begin starts a term: it forgets every outcome, and names the keys of the first
// pass. Until each has been through [Tracker.Do], a stored Degraded or
// Progressing that is True is left as the last leader wrote it, since its cause
// may yet be found. Call it in leader init, when the caches have caught up.
func (t *Tracker) Begin(keys ...string) {
	t.lock()
	defer t.mu.Unlock()
	t.unseen = sets.New(keys...)
	clear(t.retrying)
	clear(t.failed)
	t.signal()
}

// Do is [Retry], with the outcome recorded under key. As there, stop is the
// write loop's own context, and work is given the finishing one.
//
// Work that failed should be done again later, as a work queue does. Its success
// clears the key, also when all it finds is that the object has gone.
func (t *Tracker) Do(stop context.Context, key string, work func(context.Context) error) error {
	return retry(stop, work, func(attempt int, v verdict) { t.record(key, attempt, v) })
}

func (t *Tracker) record(key string, attempt int, v verdict) {
	t.lock()
	defer t.mu.Unlock()
	before := t.stateOf(key)

	// Beside a permanent cause, transient ones would come and go with every pass.
	causes := v.permanent
	if len(causes) == 0 && attempt == maxAttempts {
		causes = v.transient
	}
	switch {
	case len(causes) > 0:
		t.failed[key] = describeCauses(causes)
		t.retrying.Delete(key)
		t.unseen.Delete(key)
	case v.interrupted:
	case len(v.transient) == 0:
		delete(t.failed, key)
		t.retrying.Delete(key)
		t.unseen.Delete(key)
	case attempt > quietAttempts && !before.failed:
		t.retrying.Insert(key)
	}

	if t.stateOf(key) != before {
		t.signal()
	}
}

// keyState is all that one key contributes to the conditions.
type keyState struct {
	firstPass, retrying, failed bool
	cause                       string
}

func (t *Tracker) stateOf(key string) keyState {
	cause, failed := t.failed[key]
	return keyState{len(t.unseen) > 0, t.retrying.Has(key), failed, cause}
}

func (t *Tracker) signal() {
	select {
	case t.changed <- struct{}{}:
	default:
	}
}

// Changed receives a value when [Tracker.Apply] may have something new to say.
// Changes that come before it is read are merged. It is for one reader.
func (t *Tracker) Changed() <-chan struct{} {
	t.lock()
	defer t.mu.Unlock()
	return t.changed
}

// Apply brings stored up to date, and reports whether it needs to be written.
// Pass the conditions as they are in the cluster: one whose status stays the
// same keeps its transition time, whoever wrote it, and those of other types are
// not touched. generation becomes their observedGeneration, and may be zero.
func (t *Tracker) Apply(stored *[]metav1.Condition, generation int64) (changed bool) {
	t.lock()
	defer t.mu.Unlock()
	set := func(conditionType string, status metav1.ConditionStatus, reason, message string) {
		changed = meta.SetStatusCondition(stored, metav1.Condition{
			Type: conditionType, Status: status, Reason: reason, Message: message, ObservedGeneration: generation,
		}) || changed
	}
	firstPass := len(t.unseen) > 0

	if available := meta.FindStatusCondition(*stored, Available); available == nil || available.Reason == reasonRunning {
		set(Available, metav1.ConditionTrue, reasonRunning, "")
	}

	switch {
	case firstPass && meta.IsStatusConditionTrue(*stored, Progressing):
	case firstPass && meta.FindStatusCondition(*stored, Progressing) == nil:
		set(Progressing, metav1.ConditionTrue, reasonFirstPass, "")
	case len(t.retrying) > 0:
		set(Progressing, metav1.ConditionTrue, reasonRetrying, describeKeys(t.retrying, func(string) string { return "retrying" }))
	default:
		set(Progressing, metav1.ConditionFalse, reasonAsExpected, "")
	}

	switch {
	case firstPass && meta.IsStatusConditionTrue(*stored, Degraded):
	case len(t.failed) > 0:
		set(Degraded, metav1.ConditionTrue, reasonFailed, describeKeys(sets.KeySet(t.failed), func(key string) string { return t.failed[key] }))
	default:
		set(Degraded, metav1.ConditionFalse, reasonAsExpected, "")
	}
	return changed
}
