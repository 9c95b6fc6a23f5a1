package lease

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/fakeapi"
	"github.com/stepdown/stepdown/lease/internal/store"
)

func oldRecord(holder string, seconds int) string {
	return fmt.Sprintf(`{"holderIdentity":%q,"leaseDurationSeconds":%d,"acquireTime":null,"renewTime":"1999-01-01T00:00:00Z","leaderTransitions":2}`, holder, seconds)
}

func oldLock(annotation string, ownerPods ...string) *corev1.ConfigMap {
	lock := &corev1.ConfigMap{}
	if annotation != "" {
		lock.Annotations = map[string]string{resourcelock.LeaderElectionRecordAnnotationKey: annotation}
	}
	for _, name := range ownerPods {
		lock.OwnerReferences = append(lock.OwnerReferences, metav1.OwnerReference{APIVersion: "v1", Kind: "Pod", Name: name, UID: types.UID(name)})
	}
	return lock
}

func putPod(s *fakeapi.Server, name string, uid types.UID, phase corev1.PodPhase) {
	s.Put(podsPath+name, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Status: corev1.PodStatus{Phase: phase}})
}

func atEachStyle(t *testing.T, test func(*testing.T, *fakeapi.Server, Options)) {
	t.Setenv(store.PodNameVariable, "self")
	for _, style := range []LegacyStyle{Annotation, ForLife} {
		t.Run(string(style), func(t *testing.T) {
			fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
				putPod(s, "self", "self", corev1.PodRunning)
				test(t, s, Options{Profile: Kubernetes, LegacyConfigMap: "old", LegacyStyle: style})
			})
		})
	}
}

func TestLegacyLockIsWaitedFor(t *testing.T) {
	for name, c := range map[string]struct {
		lock *corev1.ConfigMap
		wait time.Duration
		log  string
	}{
		"bare":                  {oldLock(""), 0, "Lease acquired"},
		"released":              {oldLock(oldRecord("", 1)), quiet, "Lease acquired"},
		"held":                  {oldLock(oldRecord("x", 30)), 30 * time.Second, "lease duration of 30s"},
		"unreadable":            {oldLock("{"), 15 * time.Second, "an unreadable record"},
		"owner ended":           {oldLock("", "failed"), 0, "Lease acquired"},
		"owner gone":            {oldLock("", "gone"), 0, "Lease acquired"},
		"owner's name reused":   {oldLock("", "reused"), 0, "Lease acquired"},
		"owner holds by record": {oldLock(oldRecord("running_1", 30), "running"), 30 * time.Second, "lease duration of 30s"},
		// Its Pod ends after 40 s, and is looked at every two.
		"owner running":           {oldLock("", "running"), 40500 * time.Millisecond, `owned by the Pod \"running\"`},
		"owner is not the holder": {oldLock(oldRecord("x", 1), "gone", "running"), 40500 * time.Millisecond, "which has not ended"},
	} {
		t.Run(name, func(t *testing.T) {
			atEachStyle(t, func(t *testing.T, s *fakeapi.Server, config Options) {
				s.Put(legacyPath, c.lock.DeepCopy())
				putPod(s, "running", "running", corev1.PodRunning)
				putPod(s, "failed", "failed", corev1.PodFailed)
				putPod(s, "reused", "another", corev1.PodRunning)
				defer time.AfterFunc(40*time.Second, func() { putPod(s, "running", "running", corev1.PodSucceeded) }).Stop()

				e, ctx, log := electorOn(t, s, config)
				began := time.Now()
				_, err := e.Campaign(ctx)
				check.NoError(t, err)
				check.Equal(t, "wait", time.Since(began), c.wait)
				log.WantOnce(t, c.log)
			})
		})
	}
}

func TestLegacyLockAsOlderReleasesSeeIt(t *testing.T) {
	atEachStyle(t, func(t *testing.T, s *fakeapi.Server, c Options) {
		e, ctx, _ := electorOn(t, s, c)
		term, err := e.Campaign(ctx)
		check.NoError(t, err)
		time.Sleep(3 * time.Second)

		var record resourcelock.LeaderElectionRecord
		lock := fakeapi.Get[*corev1.ConfigMap](s, legacyPath)
		check.NoError(t, json.Unmarshal([]byte(lock.Annotations[resourcelock.LeaderElectionRecordAnnotationKey]), &record))
		check.Equal(t, "holder", record.HolderIdentity, term.Identity())
		check.Equal(t, "duration", record.LeaseDurationSeconds, 15)
		check.Equal(t, "renewed after", record.RenewTime.Sub(record.AcquireTime.Time), 2*time.Second)

		check.NoError(t, term.Release(ctx))
		released := fakeapi.Get[*corev1.ConfigMap](s, legacyPath)
		if c.LegacyStyle == ForLife {
			check.Equal(t, "owners", fmt.Sprint(lock.OwnerReferences), fmt.Sprint(oldLock("", "self").OwnerReferences))
			check.Equal(t, "lock after the release", released, nil)
		} else {
			check.Equal(t, "owners", len(lock.OwnerReferences), 0)
			check.Equal(t, "holder after the release", store.DecodeConfigMap(released).Holder, "")
		}
	})
}

func TestConfigMapWithDataIsNotAdopted(t *testing.T) {
	atEachStyle(t, func(t *testing.T, s *fakeapi.Server, c Options) {
		s.Put(legacyPath, &corev1.ConfigMap{Data: map[string]string{"k": "v"}})
		e, ctx, _ := electorOn(t, s, c)
		_, err := e.Campaign(ctx)
		check.Error(t, err, "the ConfigMap ns/old holds data")
		check.NoError(t, e.Close(ctx))
		check.Equal(t, "changes, including the test's own two", s.Changes(), 2)
	})
}

func TestDataThatAppearsInALockSurvives(t *testing.T) {
	addData := func(s *fakeapi.Server) {
		lock := fakeapi.Get[*corev1.ConfigMap](s, legacyPath)
		lock.Data = map[string]string{"k": "v"}
		s.Put(legacyPath, lock)
	}
	t.Run("in a campaign", func(t *testing.T) {
		atEachStyle(t, func(t *testing.T, s *fakeapi.Server, c Options) {
			s.Put(legacyPath, oldLock(oldRecord("x", 30)))
			time.AfterFunc(time.Second, func() { addData(s) })
			e, ctx, _ := electorOn(t, s, c)
			_, err := e.Campaign(ctx)
			check.Error(t, err, "holds data")
			check.NoError(t, e.Close(ctx))
			check.Equal(t, "holder of the Lease", *fakeapi.Get[*coordinationv1.Lease](s, leasePath).Spec.HolderIdentity, "")
		})
	})
	t.Run("in a term", func(t *testing.T) {
		atEachStyle(t, func(t *testing.T, s *fakeapi.Server, c Options) {
			e, ctx, _ := electorOn(t, s, c)
			term, err := e.Campaign(ctx)
			check.NoError(t, err)
			addData(s)
			check.NoError(t, term.Release(ctx))
			lock := fakeapi.Get[*corev1.ConfigMap](s, legacyPath)
			check.Equal(t, "data", lock.Data["k"], "v")
			check.Equal(t, "owners", len(lock.OwnerReferences), 0)
		})
	})
}

// A leader that is killed releases nothing, and its Pod's dependants are deleted.
func TestLeaderDisownsALockThatGainsData(t *testing.T) {
	atEachStyle(t, func(t *testing.T, s *fakeapi.Server, c Options) {
		e, ctx, _ := electorOn(t, s, c)
		term, err := e.Campaign(ctx)
		check.NoError(t, err)
		lock := fakeapi.Get[*corev1.ConfigMap](s, legacyPath)
		lock.Data = map[string]string{"k": "v"}
		s.Put(legacyPath, lock)
		time.Sleep(3 * time.Second)
		check.Equal(t, "owners", len(fakeapi.Get[*corev1.ConfigMap](s, legacyPath).OwnerReferences), 0)
		check.NoError(t, term.Err())
	})
}

func TestForLifeNeedsItsPod(t *testing.T) {
	t.Setenv(store.PodNameVariable, "absent")
	fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
		e, ctx, _ := electorOn(t, s, Options{Profile: Kubernetes, LegacyConfigMap: "old", LegacyStyle: ForLife})
		_, err := e.Campaign(ctx)
		check.Error(t, err, `the Pod "absent" is not in the Lease's namespace`)
	})
}
