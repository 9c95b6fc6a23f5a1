package production

import (
	"testing"

	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/lease"
)

// A release with an annotation lock is rolled back to a leader for life, which
// cannot make sense of a lock that has no owner.
func TestRemoveStaleLockEndsTheEndlessWait(t *testing.T) {
	t.Parallel()
	for sig, ending := range endings {
		t.Run(sig.String(), func(t *testing.T) {
			m := newMigration(t, lease.Annotation, ending.lease)
			newer := m.startNew("new")
			newer.Works()
			m.Churn()

			unmended := m.startOld("unmended", lease.ForLife)
			unmended.Logs("Leader lock configmap must have exactly one owner reference.")
			m.Must(unmended.Close())

			mended := m.startOld("mended", lease.ForLife, "--remove-stale-lock")
			mended.Says("Waiting for the lock", `held by \"new_`)
			m.bideTime(newer)
			end(newer, sig)
			m.awaitHeartbeat(mended)

			second := m.startOld("second", lease.ForLife, "--remove-stale-lock")
			second.Logs("Not the leader. Waiting.")
			m.expectWriters("new", "mended")
			m.expectExpiries(ending.expiries)
		})
	}
}

func TestRemoveStaleLockLogsAndRetriesErrors(t *testing.T) {
	m := newMigration(t, lease.Annotation, longLease)
	m.createLock(nil)
	p, err := proxy.Start(history.Outsider, m.Account, m.Recorder)
	must(t, err)
	defer p.Close()
	client, err := kubernetes.NewForConfig(p.Config())
	must(t, err)
	p.Inject(proxy.Reset().Once(), proxy.Verb("delete"))

	logger := ktesting.NewLogger(t, ktesting.NewConfig(ktesting.BufferLogs(true)))
	must(t, lease.RemoveStaleLock(klog.NewContext(m.Context(), logger), client.CoreV1().ConfigMaps(m.Namespace), lockName))
	m.Await(ever, m.lock, proxy.Verb("delete"), proxy.Succeeded)
	contains(t, logger.GetSink().(ktesting.Underlier).GetBuffer().String(), "ERROR Request for the lock failed")
}

func TestRemoveStaleLockSparesData(t *testing.T) {
	m := newMigration(t, lease.Annotation, longLease)
	m.createLock(map[string]string{"key": "value"})
	old := m.startOld("old", lease.ForLife, "--remove-stale-lock")
	old.Exits(1)
	old.Says("holds data")
	m.Never("it wrote", m.lock, proxy.Write)
}
