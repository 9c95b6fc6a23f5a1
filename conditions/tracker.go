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

const (
	// A blip is so many failures within so long, and does not show. A conflict with
	// a cache that is a moment behind is routine, and not worth two status writes.
	blipAttempts = 4
	blipTime     = time.Second

	// degradeAfter is enough for etcd to elect a leader.
	degradeAfter = 10 * time.Second
)

// A Tracker remembers how the work for each key last went. The zero value is
// ready for use by many goroutines, as long as no two work on one key at once,
// which a work queue ensures.
type Tracker struct {
	mu       sync.Mutex
	unseen   sets.Set[string]     // what is left of the first pass
	troubled map[string]time.Time // key to when its transient errors began
	failed   map[string]string    // key to cause
	changed  chan struct{}

	// degraded is set once this term has reported it, which makes a stored Degraded
	// its own.
	degraded bool
}

// lock makes the zero value usable.
func (t *Tracker) lock() {
	t.mu.Lock()
	if t.changed == nil {
		t.troubled, t.failed, t.changed = map[string]time.Time{}, map[string]string{}, make(chan struct{}, 1)
	}
}

// Begin starts a term: it forgets every outcome, and names the keys of the first
// pass. Until each has been through [Tracker.Do], a stored Degraded or
// Progressing that is True is left as the last leader wrote it, since its cause
// may yet be found. Call it in leader init, when the caches have caught up.
func (t *Tracker) Begin(keys ...string) {
	t.lock()
	defer t.mu.Unlock()
	t.unseen, t.degraded = sets.New(keys...), false
	clear(t.troubled)
	clear(t.failed)
	t.signal()
}

// Do calls work, and records the outcome under key. As for [Retry], stop is the
// write loop's own context, and work is given the finishing one.
//
// Do retries only a blip, so that trouble with one key does not tie up a worker.
// If it returns an error, call it again later, as a work queue does: a transient
// error degrades once it has lasted for ten seconds. Success clears the key, also
// when all that work finds is that the object has gone.
func (t *Tracker) Do(stop context.Context, key string, work func(context.Context) error) error {
	began := time.Now()
	return retry(stop, work, func(attempt int, v verdict) bool {
		return t.record(key, v, attempt <= blipAttempts && time.Since(began) < blipTime)
	})
}

// record reports whether v is a blip. It is not if there is trouble already.
func (t *Tracker) record(key string, v verdict, early bool) (blip bool) {
	t.lock()
	defer t.mu.Unlock()
	before := t.stateOf(key)

	// Beside a permanent cause, transient ones would come and go with every pass.
	causes := v.permanent
	since, troubled := t.troubled[key]
	if len(causes) == 0 && troubled && time.Since(since) >= degradeAfter {
		causes = v.transient
	}
	switch {
	case len(causes) > 0:
		t.failed[key] = describeCauses(causes)
		delete(t.troubled, key)
		t.unseen.Delete(key)
	case v.interrupted:
	case len(v.transient) == 0:
		delete(t.failed, key)
		delete(t.troubled, key)
		t.unseen.Delete(key)
	case troubled:
	case early && !before.failed && len(t.troubled) == 0:
		return true
	default:
		t.troubled[key] = time.Now()
	}

	if t.stateOf(key) != before {
		t.signal()
	}
	return false
}

// keyState is all that one key contributes to the conditions.
type keyState struct {
	firstPass, retrying, failed bool
	cause                       string
}

func (t *Tracker) stateOf(key string) keyState {
	cause, failed := t.failed[key]
	_, troubled := t.troubled[key]
	return keyState{len(t.unseen) > 0, troubled && !failed, failed, cause}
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
	firstPass, failed := len(t.unseen) > 0, sets.KeySet(t.failed)
	retrying := sets.KeySet(t.troubled).Difference(failed)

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
	case firstPass && !t.degraded && meta.IsStatusConditionTrue(*stored, Degraded):
	case len(t.failed) > 0:
		t.degraded = true
		set(Degraded, metav1.ConditionTrue, reasonFailed, describeKeys(failed, func(key string) string { return t.failed[key] }))
	default:
		set(Degraded, metav1.ConditionFalse, reasonAsExpected, "")
	}
	return changed
}
