package e2e

// No proxy stands between a Pod and its API server, so this history is made of watch
// events, and shows only the writes that landed. Resource versions put them in order.
// That assumes that Leases, Pods and ConfigMaps are in one etcd, as they usually are.

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/stepdown/stepdown/test/harness"
)

const (
	// countKey is in the source and its copy, and leaderKey is in the operator's status.
	countKey  = "count"
	leaderKey = "leader"

	// watchAllowance is how much later than a standby the test may see a renewal.
	watchAllowance = time.Second
)

// A moment is a change's place in the server's order, and the time when the test saw it.
type moment struct {
	revision uint64
	seen     time.Time
}

func (m moment) happened() bool { return m.revision != 0 }

func (m moment) String() string {
	return fmt.Sprintf("%s (version %d)", m.seen.Format("15:04:05.000"), m.revision)
}

func (m moment) since(earlier moment) time.Duration {
	return m.seen.Sub(earlier.seen).Round(time.Millisecond)
}

type version[T any] struct {
	moment
	object  T
	deleted bool
}

type history struct {
	leases           []version[*coordinationv1.Lease]
	statuses, copies []version[*corev1.ConfigMap]
	pods             []version[*corev1.Pod]
}

// A term is the time for which the Lease named one holder.
type term struct {
	holder   string
	duration time.Duration
	// renewal is the holder's last write. end is the first record that does not name it.
	claim, renewal, end moment
	// released is set if that record names nobody.
	released bool
	// declaredDead is set if a restarted container marked the holder as dead.
	declaredDead bool
}

func (t term) pod() string {
	pod, _, _ := strings.Cut(t.holder, "_")
	return pod
}

func (t term) includes(m moment) bool {
	return t.claim.revision < m.revision && (!t.end.happened() || m.revision < t.end.revision)
}

func (h history) terms() (terms []term) {
	var held string
	for _, record := range h.leases {
		holder := valueOf(record.object.Spec.HolderIdentity)
		duration := time.Duration(valueOf(record.object.Spec.LeaseDurationSeconds)) * time.Second
		if held != "" {
			current := &terms[len(terms)-1]
			if declaresDead(record.object, held) {
				current.declaredDead = true
			} else if holder == held {
				current.renewal = record.moment
			}
			if holder != held {
				current.end, current.released = record.moment, holder == ""
			}
		}
		if holder != held && holder != "" {
			terms = append(terms, term{holder: holder, duration: duration, claim: record.moment, renewal: record.moment})
		}
		held = holder
	}
	return terms
}

func declaresDead(lease *coordinationv1.Lease, holder string) bool {
	var note struct {
		Identity string
		Dead     bool
	}
	err := json.Unmarshal([]byte(lease.Annotations[harness.HolderAnnotation]), &note)
	return err == nil && note.Dead && note.Identity == holder
}

// A write is one of the operator's. Only the status names its writer.
type write struct {
	moment
	writer string
}

func (h history) writes() (writes []write) {
	for _, status := range h.statuses {
		// A status without the key is the test's own edit.
		if leader, ok := status.object.Data[leaderKey]; ok {
			writes = append(writes, write{status.moment, leader})
		}
	}
	for _, written := range h.copies {
		writes = append(writes, write{moment: written.moment})
	}
	slices.SortFunc(writes, func(a, b write) int { return cmp.Compare(a.revision, b.revision) })
	return writes
}

func (h history) writesIn(t term) []write {
	return slices.DeleteFunc(h.writes(), func(w write) bool { return !t.includes(w.moment) })
}

// An exit is the kubelet's first report that a container has terminated.
type exit struct {
	moment
	*corev1.ContainerStateTerminated
}

// exitAfter returns the first exit in the Pod that was reported after m.
func (h history) exitAfter(pod string, m moment) (exit, bool) {
	known := map[string]bool{}
	for _, p := range h.pods {
		if p.object.Name != pod {
			continue
		}
		status := containerStatus(p.object)
		for _, state := range []*corev1.ContainerStateTerminated{status.LastTerminationState.Terminated, status.State.Terminated} {
			// The kubelet makes up an exit without these when it has lost track of a container.
			if state == nil || state.ContainerID == "" || state.FinishedAt.IsZero() {
				continue
			}
			if !known[state.ContainerID] && p.revision > m.revision {
				return exit{p.moment, state}, true
			}
			known[state.ContainerID] = true
		}
	}
	return exit{}, false
}

// A cause is the reason why a term ended.
type cause string

const (
	stillHeld cause = "still held"
	released  cause = "released"
	restarted cause = "freed by the restarted container"
	reported  cause = "taken on the kubelet's report"
	expired   cause = "expired"
	usurped   cause = "taken from a holder that may have been alive"
)

// causeOfEnd judges by the history alone, and not by what the operator says.
func (h history) causeOfEnd(t term) cause {
	death, died := h.exitAfter(t.pod(), t.renewal)
	switch {
	case !t.end.happened():
		return stillHeld
	case t.released && !t.declaredDead:
		return released
	case t.end.since(t.renewal) >= t.duration-watchAllowance:
		return expired
	case died && t.declaredDead:
		return restarted
	case died && death.revision < t.end.revision:
		return reported
	}
	return usurped
}

// check returns an error for each sign of a second writer.
func (h history) check() error {
	var found []error
	terms := h.terms()
	for _, t := range terms {
		if h.causeOfEnd(t) == usurped {
			found = append(found, fmt.Errorf("at %s the Lease was taken from %s, %s after a renewal, with no report of its exit", t.end, t.holder, t.end.since(t.renewal)))
		}
	}
	for _, w := range h.writes() {
		switch i := slices.IndexFunc(terms, func(t term) bool { return t.includes(w.moment) }); {
		case i < 0:
			found = append(found, fmt.Errorf("at %s there was a write while nobody held the Lease", w.moment))
		case w.writer != "" && w.writer != terms[i].holder:
			found = append(found, fmt.Errorf("at %s %s wrote in the term of %s", w.moment, w.writer, terms[i].holder))
		}
	}
	highest := 0
	for _, written := range h.copies {
		count, _ := strconv.Atoi(written.object.Data[countKey])
		if count < highest {
			found = append(found, fmt.Errorf("at %s the copy went back from %d to %d", written.moment, highest, count))
		}
		highest = max(highest, count)
	}
	return errors.Join(found[:min(len(found), 10)]...)
}

// livePods returns the latest version of each Pod that still exists.
func (h history) livePods() map[string]*corev1.Pod {
	pods := map[string]*corev1.Pod{}
	for _, p := range h.pods {
		if pods[p.object.Name] = p.object; p.deleted {
			delete(pods, p.object.Name)
		}
	}
	return pods
}

// containerStatus returns the status of the Pod's only container, if it has one yet.
func containerStatus(pod *corev1.Pod) (status corev1.ContainerStatus) {
	if pod != nil && len(pod.Status.ContainerStatuses) > 0 {
		status = pod.Status.ContainerStatuses[0]
	}
	return status
}

func valueOf[T any](field *T) (value T) {
	if field != nil {
		value = *field
	}
	return value
}
