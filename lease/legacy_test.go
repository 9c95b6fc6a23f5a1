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
)

func oldRecord(holder string, seconds int) string {
	return fmt.Sprintf(`{"holderIdentity":%q,"leaseDurationSeconds":%d,"acquireTime":null,"renewTime":"1999-01-01T00:00:00Z","leaderTransitions":2}`, holder, seconds)
}

func oldLock(annotation string, ownerPods ...string) *corev1.ConfigMap {
	lock := &corev1.ConfigMap{}
	if annotation != "" {
		lock.Annotations = map[string]string{leaderAnnotation: annotation}
	}
	for _, name := range ownerPods {
		lock.OwnerReferences = append(lock.OwnerReferences, metav1.OwnerReference{APIVersion: "v1", Kind: "Pod", Name: name, UID: types.UID(name)})
	}
	return lock
}

func (s *apiServer) putPod(name string, uid types.UID, phase corev1.PodPhase) {
	s.put(podsPath+name, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Status: corev1.PodStatus{Phase: phase}})
}

func atEachStyle(t *testing.T, test func(*testing.T, *apiServer, Options)) {
	t.Setenv(podNameVariable, "self")
	for _, style := range []LegacyStyle{Annotation, ForLife} {
		t.Run(string(style), func(t *testing.T) {
			withAPIServer(t, func(t *testing.T, s *apiServer) {
				s.putPod("self", "self", corev1.PodRunning)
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
		"released":              {oldLock(oldRecord("", 1)), 0, "Lease acquired"},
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
			atEachStyle(t, func(t *testing.T, s *apiServer, config Options) {
				s.put(legacyPath, c.lock.DeepCopy())
				s.putPod("running", "running", corev1.PodRunning)
				s.putPod("failed", "failed", corev1.PodFailed)
				s.putPod("reused", "another", corev1.PodRunning)
				defer time.AfterFunc(40*time.Second, func() { s.putPod("running", "running", corev1.PodSucceeded) }).Stop()

				e, ctx, log := s.elector(t, config)
				began := time.Now()
				_, err := e.Campaign(ctx)
				must(t, err)
				want(t, "wait", time.Since(began), c.wait)
				log.wantOnce(t, c.log)
			})
		})
	}
}

func TestLegacyLockAsOlderReleasesSeeIt(t *testing.T) {
	atEachStyle(t, func(t *testing.T, s *apiServer, c Options) {
		e, ctx, _ := s.elector(t, c)
		term, err := e.Campaign(ctx)
		must(t, err)
		time.Sleep(3 * time.Second)

		var record resourcelock.LeaderElectionRecord
		lock := get[*corev1.ConfigMap](s, legacyPath)
		must(t, json.Unmarshal([]byte(lock.Annotations[resourcelock.LeaderElectionRecordAnnotationKey]), &record))
		want(t, "holder", record.HolderIdentity, term.Identity())
		want(t, "duration", record.LeaseDurationSeconds, 15)
		want(t, "renewed after", record.RenewTime.Sub(record.AcquireTime.Time), 2*time.Second)

		must(t, term.Release(ctx))
		released := get[*corev1.ConfigMap](s, legacyPath)
		if c.LegacyStyle == ForLife {
			want(t, "owners", fmt.Sprint(lock.OwnerReferences), fmt.Sprint(oldLock("", "self").OwnerReferences))
			want(t, "lock after the release", released, nil)
		} else {
			want(t, "owners", len(lock.OwnerReferences), 0)
			want(t, "holder after the release", decodeConfigMap(released).holder, "")
		}
	})
}

func TestConfigMapWithDataIsNotAdopted(t *testing.T) {
	atEachStyle(t, func(t *testing.T, s *apiServer, c Options) {
		s.put(legacyPath, &corev1.ConfigMap{Data: map[string]string{"k": "v"}})
		e, ctx, _ := s.elector(t, c)
		_, err := e.Campaign(ctx)
		wantError(t, err, "the ConfigMap ns/old holds data")
		must(t, e.Close(ctx))
		s.locked(func() { want(t, "changes beyond the test's own two", len(s.events), 2) })
	})
}

func TestDataThatAppearsInALockSurvives(t *testing.T) {
	addData := func(s *apiServer) {
		lock := get[*corev1.ConfigMap](s, legacyPath)
		lock.Data = map[string]string{"k": "v"}
		s.put(legacyPath, lock)
	}
	t.Run("in a campaign", func(t *testing.T) {
		atEachStyle(t, func(t *testing.T, s *apiServer, c Options) {
			s.put(legacyPath, oldLock(oldRecord("x", 30)))
			time.AfterFunc(time.Second, func() { addData(s) })
			e, ctx, _ := s.elector(t, c)
			_, err := e.Campaign(ctx)
			wantError(t, err, "holds data")
			must(t, e.Close(ctx))
			want(t, "holder of the Lease", *get[*coordinationv1.Lease](s, leasePath).Spec.HolderIdentity, "")
		})
	})
	t.Run("in a term", func(t *testing.T) {
		atEachStyle(t, func(t *testing.T, s *apiServer, c Options) {
			e, ctx, _ := s.elector(t, c)
			term, err := e.Campaign(ctx)
			must(t, err)
			addData(s)
			must(t, term.Release(ctx))
			lock := get[*corev1.ConfigMap](s, legacyPath)
			want(t, "data", lock.Data["k"], "v")
			want(t, "owners", len(lock.OwnerReferences), 0)
		})
	})
}

// A leader that is killed releases nothing, and its Pod's dependants are deleted.
func TestLeaderDisownsALockThatGainsData(t *testing.T) {
	atEachStyle(t, func(t *testing.T, s *apiServer, c Options) {
		e, ctx, _ := s.elector(t, c)
		term, err := e.Campaign(ctx)
		must(t, err)
		lock := get[*corev1.ConfigMap](s, legacyPath)
		lock.Data = map[string]string{"k": "v"}
		s.put(legacyPath, lock)
		time.Sleep(3 * time.Second)
		want(t, "owners", len(get[*corev1.ConfigMap](s, legacyPath).OwnerReferences), 0)
		must(t, term.Err())
	})
}

func TestLegacyLockWithOddTimesCanBeFenced(t *testing.T) {
	withAPIServer(t, func(t *testing.T, s *apiServer) {
		const annotation = `{"holderIdentity":"x","renewTime":"9999-12-31T23:59:59-12:00"}`
		s.put(legacyPath, oldLock(annotation))
		conn, err := newCluster(s.config(), Options{Namespace: "ns", LegacyConfigMap: "old"}).connect(t.Context())
		must(t, err)
		base, err := conn.stores[1].do(t.Context(), &request{verb: verbRead})
		must(t, err)
		m := machine{identity: "me", view: view{record: base}}
		_, err = conn.stores[1].do(t.Context(), m.send(time.Now(), verbFence, false))
		must(t, err)
		want(t, "record", get[*corev1.ConfigMap](s, legacyPath).Annotations[leaderAnnotation], annotation)
	})
}

func TestForLifeNeedsItsPod(t *testing.T) {
	t.Setenv(podNameVariable, "absent")
	withAPIServer(t, func(t *testing.T, s *apiServer) {
		e, ctx, _ := s.elector(t, Options{Profile: Kubernetes, LegacyConfigMap: "old", LegacyStyle: ForLife})
		_, err := e.Campaign(ctx)
		wantError(t, err, `the Pod "absent" is not in the Lease's namespace`)
	})
}
