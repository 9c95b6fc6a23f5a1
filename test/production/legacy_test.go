package production

import (
	"encoding/json"
	"slices"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/test/harness"
)

const oldRelease harness.Program = "test/production/oldrelease"

const lockName = "old-lock"

// A migration is a scenario in which old releases take part. Each replica has a Pod.
type migration struct {
	*harness.Scenario
	t             *testing.T
	leaseDuration time.Duration
}

func newMigration(t *testing.T, style lease.LegacyStyle, leaseDuration time.Duration) migration {
	s := parallel(t, append(timings(leaseDuration), "--leader-elect-legacy-configmap="+lockName, "--leader-elect-legacy-style="+string(style))...)
	s.LegacyLock = lockName
	grant(t, s.Namespace, allow("get", "", "pods"), allow("delete", "", "pods"))
	return migration{s, t, leaseDuration}
}

func (m migration) createPod(name string) {
	m.Must(errorOf(admin().CoreV1().Pods(m.Namespace).Create(m.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "operator", Image: "operator"}}},
	}, metav1.CreateOptions{})))
}

func (m migration) deletePod(name string) {
	m.Must(admin().CoreV1().Pods(m.Namespace).Delete(m.Context(), name, metav1.DeleteOptions{}))
}

func (m migration) evictPod(name string) {
	m.Must(errorOf(admin().CoreV1().Pods(m.Namespace).Patch(m.Context(), name, types.MergePatchType,
		[]byte(`{"status":{"phase":"Failed","reason":"Evicted"}}`), metav1.PatchOptions{}, "status")))
}

func (m migration) startNew(name string, args ...string) *harness.Actor {
	m.createPod(name)
	return m.Start(name, args...)
}

// startOld starts an old release, whose heartbeat is a ConfigMap with its name.
func (m migration) startOld(name string, style lease.LegacyStyle, args ...string) *harness.Actor {
	m.createPod(name)
	r := addOutsider(m.t, m.Scenario, name)
	path, err := oldRelease.Build(m.Context())
	m.Must(err)
	r.Spec.Path = path
	r.Spec.Args = append([]string{
		"--namespace=" + m.Namespace, "--lock=" + lockName, "--heartbeat=" + name, "--style=" + string(style),
		"--lease-duration=" + m.leaseDuration.String(),
	}, args...)
	return r.Start()
}

func (m migration) awaitHeartbeat(old *harness.Actor) {
	m.t.Helper()
	m.Await(ever, proxy.Object(m.Namespace, old.Name), proxy.Verb("patch"), proxy.Succeeded)
}

// awaitLook waits until an old release has read the lock once more.
func (m migration) awaitLook() {
	m.t.Helper()
	m.Await(time.Now(), proxy.From(history.Outsider), m.lock, proxy.Verb("get"), proxy.Succeeded)
}

// bideTime lets a replica renew for longer than a short lease lasts, in which
// time nobody who waits may take over.
func (m migration) bideTime(r *harness.Actor) {
	m.t.Helper()
	renewals := 2
	if m.leaseDuration == shortLease {
		renewals += int(shortLease / time.Second)
	}
	r.Renews(renewals)
}

func (m migration) lock(r proxy.Request) bool { return proxy.Object(m.Namespace, lockName)(r) }

// expectWriters checks who has done a leader's work so far, in turn. Two leaders
// at once would alternate.
func (m migration) expectWriters(want ...string) {
	m.t.Helper()
	var got []string
	for _, r := range m.Recorder.Requests(proxy.Write, proxy.Resource("configmaps"), proxy.Not(m.lock)) {
		if r.Client != history.Outsider {
			got = append(got, r.Client)
		} else if r.Verb == "patch" {
			got = append(got, r.Name)
		}
	}
	if got = slices.Compact(got); !slices.Equal(got, want) {
		m.t.Fatalf("the writers were %v, want %v", got, want)
	}
}

func holderOf(lock *corev1.ConfigMap) string {
	var record resourcelock.LeaderElectionRecord
	_ = json.Unmarshal([]byte(lock.Annotations[resourcelock.LeaderElectionRecordAnnotationKey]), &record) // none is no holder
	return record.HolderIdentity
}

// changedNothing matches an old release's second renewal within one second. Its
// record counts whole seconds, so the server stores nothing and nobody can see it.
func changedNothing(r proxy.Request) bool {
	sent, stored := r.Sent.ConfigMap, r.Stored.ConfigMap
	return sent != nil && stored != nil && sent.ResourceVersion == stored.ResourceVersion
}

// expectExpiries checks how often a record that named a holder was replaced or
// deleted by the other side, and that each had run out by then.
func (m migration) expectExpiries(want int) {
	m.t.Helper()
	var got int
	var last proxy.Request
	for _, r := range m.Recorder.Requests(m.lock, proxy.Write, proxy.Succeeded, proxy.Not(changedNothing)) {
		if held := last.Sent.ConfigMap; held != nil && holderOf(held) != "" && r.Client != last.Client {
			got++
			if age := r.Reached.Sub(last.Reached); age < m.leaseDuration {
				m.t.Errorf("the record of %s was only %v old at: %s", holderOf(held), age, r)
			}
		}
		last = r
	}
	if got != want {
		m.t.Errorf("%d records were left to expire, want %d", got, want)
	}
}

// expectLeaseOutside checks that the Lease was taken first and released last.
func (m migration) expectLeaseOutside(r *harness.Actor) {
	m.t.Helper()
	writes := m.Recorder.Requests(r.Sent, proxy.Write, proxy.Succeeded, func(r proxy.Request) bool { return proxy.Lease(r) || m.lock(r) })
	if first, last := writes[0], writes[len(writes)-1]; !proxy.Claim(first) || !proxy.Release(last) {
		m.t.Errorf("its first write to a lock was %s, and its last %s", first, last)
	}
}

// end stops a replica, by TERM or by KILL.
func end(r *harness.Actor, sig syscall.Signal) {
	r.Send(sig)
	r.Exits(map[syscall.Signal]int{syscall.SIGTERM: 0, syscall.SIGKILL: -1}[sig])
}

// endings say how many records a leader leaves to expire, and so which lease suits.
var endings = map[syscall.Signal]struct {
	expiries int
	lease    time.Duration
}{syscall.SIGTERM: {0, longLease}, syscall.SIGKILL: {1, shortLease}}

func TestUpgradeAndDowngradeWithAnAnnotationLock(t *testing.T) {
	t.Parallel()
	for sig, ending := range endings {
		t.Run(sig.String(), func(t *testing.T) {
			m := newMigration(t, lease.Annotation, ending.lease)
			old := m.startOld("old", lease.Annotation)
			m.awaitHeartbeat(old)
			m.Churn()

			upgraded := m.startNew("new")
			upgraded.Says("Waiting for the lock", lockName, `held by \"old\"`)
			m.bideTime(upgraded)
			end(old, sig)
			upgraded.Works()

			downgraded := m.startOld("downgraded", lease.Annotation)
			m.awaitLook()
			m.bideTime(upgraded)
			end(upgraded, sig)
			m.awaitHeartbeat(downgraded)

			m.expectWriters("old", "new", "downgraded")
			m.expectExpiries(2 * ending.expiries)
			if sig == syscall.SIGTERM {
				m.expectLeaseOutside(upgraded)
			}
		})
	}
}

func TestUpgradeAndDowngradeWithALeaderForLife(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		sig    syscall.Signal
		endPod func(migration, string)
	}{
		"terminated": {syscall.SIGTERM, migration.deletePod},
		"killed":     {syscall.SIGKILL, migration.deletePod},
		"evicted":    {syscall.SIGKILL, migration.evictPod},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMigration(t, lease.ForLife, endings[tc.sig].lease)
			old := m.startOld("old", lease.ForLife)
			m.awaitHeartbeat(old)
			m.Churn()

			upgraded := m.startNew("new")
			upgraded.Says("Waiting for the lock", lockName, `owned by the Pod \"old\"`)
			upgraded.Renews(2)
			end(old, tc.sig)
			m.bideTime(upgraded) // the kubelet may yet restart it, still as the leader
			m.expectWriters("old")
			tc.endPod(m, "old")
			upgraded.Works()

			downgraded := m.startOld("downgraded", lease.ForLife)
			downgraded.Logs("Not the leader. Waiting.")
			upgraded.Works()
			end(upgraded, tc.sig)
			if tc.sig == syscall.SIGTERM {
				m.expectLeaseOutside(upgraded)
			} else {
				m.awaitLook()
				tc.endPod(m, "new") // and only the garbage collector deletes the lock
			}
			m.awaitHeartbeat(downgraded)
			m.expectWriters("old", "new", "downgraded")
			m.Never("it needed more than to get Pods", upgraded.Sent, proxy.Resource("pods"), proxy.Not(proxy.Verb("get")))
		})
	}
}

func TestNewReplicasDoNotWaitForEachOthersPods(t *testing.T) {
	m := newMigration(t, lease.ForLife, shortLease)
	a := m.startNew("a")
	a.Works()
	b := m.startNew("b")
	b.Logs("Waiting for the lock")
	end(a, syscall.SIGKILL)
	b.Works()

	m.deletePod("a")
	if owners := b.Awaits(time.Now(), m.lock, proxy.Write, proxy.Succeeded).Stored.ConfigMap.OwnerReferences; len(owners) != 1 || owners[0].Name != "b" {
		t.Errorf("the lock's owners are %v, want b alone", owners)
	}
	m.expectExpiries(1)
	m.Settle()
}

// An old release sees only the ConfigMap, so a healthy Lease must count for nothing.
func TestALeaderThatCannotRenewTheOldLockStopsWriting(t *testing.T) {
	m := newMigration(t, lease.Annotation, shortLease)
	newer := m.startNew("new", "--drain-delay=1h")
	newer.Works()
	m.Churn()
	old := m.startOld("old", lease.Annotation)
	m.awaitLook()

	newer.Proxy.Inject(proxy.Stall(), m.lock)
	m.awaitHeartbeat(old)
	newer.Exits(1)
	contains(t, newer.Logs("Lease lost").Fields["err"], "ConfigMap", lockName)
	m.expectWriters("new", "old")
	m.expectExpiries(1)
}

func TestALeaderRecreatesADeletedOldLock(t *testing.T) {
	m := newMigration(t, lease.ForLife, longLease)
	a := m.startNew("a")
	a.Works()
	deleted := time.Now()
	m.Must(admin().CoreV1().ConfigMaps(m.Namespace).Delete(m.Context(), lockName, metav1.DeleteOptions{}))
	lock := a.Awaits(deleted, m.lock, proxy.Verb("create"), proxy.Succeeded).Stored.ConfigMap
	if owners := lock.OwnerReferences; len(owners) != 1 || owners[0].Name != "a" || holderOf(lock) != a.Logs("Lease acquired").Fields["identity"] {
		t.Errorf("it came back as %v", lock)
	}
	m.Settle()
}

func TestAcquireTimeoutNamesWhatBlocks(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		block func(migration, *harness.Actor)
		want  []string
	}{
		"another replica": {
			func(m migration, _ *harness.Actor) { m.startNew("holder").Works() },
			[]string{"Lease", `held by "holder_`},
		},
		"a leader for life": {
			func(m migration, _ *harness.Actor) { m.awaitHeartbeat(m.startOld("old", lease.ForLife)) },
			[]string{lockName, `owned by the Pod "old"`},
		},
		"a server that does not answer": {
			func(_ migration, r *harness.Actor) { r.Proxy.Inject(proxy.Reset(), proxy.Lease) },
			[]string{"Lease", "requests for it have not succeeded"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMigration(t, lease.ForLife, longLease)
			m.createPod("late")
			late := m.Add("late", "--leader-elect-acquire-timeout=10s")
			tc.block(m, late)
			late.Start().Exits(1)
			contains(t, late.Logs("Exiting").Fields["err"], append(tc.want, "acquire timeout")...)
			m.Never("it worked", late.Sent, proxy.Write, proxy.Resource("configmaps"))
			if writes := m.Recorder.Requests(late.Sent, proxy.Lease, proxy.Write, proxy.Succeeded); len(writes) > 0 && !proxy.Release(writes[len(writes)-1]) {
				t.Error("it left the Lease held")
			}
		})
	}
}

func TestAMistakenLegacyLockChangesNothing(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		style lease.LegacyStyle
		pod   string
		data  map[string]string
		code  int
		want  string
	}{
		"no POD_NAME":        {lease.ForLife, "", nil, 2, "POD_NAME is not set"},
		"a wrong POD_NAME":   {lease.ForLife, "nonesuch", nil, 1, `the Pod "nonesuch"`},
		"data, for life":     {lease.ForLife, "a", map[string]string{"key": "value"}, 1, "holds data"},
		"data, in the other": {lease.Annotation, "a", map[string]string{"key": "value"}, 1, "holds data"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMigration(t, tc.style, longLease)
			m.createPod("a")
			m.createLock(tc.data)
			a := m.Add("a")
			a.Spec.Pod = tc.pod
			a.Start().Exits(tc.code)
			contains(t, a.Logs("Exiting").Fields["err"], tc.want)
			m.Never("it wrote", a.Sent, proxy.Write)
		})
	}
}

func (m migration) createLock(data map[string]string) {
	m.Must(errorOf(admin().CoreV1().ConfigMaps(m.Namespace).Create(m.Context(),
		&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: lockName}, Data: data}, metav1.CreateOptions{})))
}
