package lease

import (
	"context"
	"math"
	"net/http"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestLeaseOnTheWire(t *testing.T) {
	t.Setenv(podNameVariable, "pod")
	withAPIServer(t, func(t *testing.T, s *apiServer) {
		s.put(leasePath, &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"theirs": "1"}, Annotations: map[string]string{"note": "2"}},
			Spec:       coordinationv1.LeaseSpec{LeaseTransitions: new(int32(4))},
		})
		e, ctx, log := s.elector(t, Options{Profile: Kubernetes, LeaseDuration: 15100 * time.Millisecond, Labels: map[string]string{"ours": "3"}})
		began := time.Now()
		term, err := e.Campaign(ctx)
		must(t, err)
		time.Sleep(3 * time.Second)

		held := get[*coordinationv1.Lease](s, leasePath)
		want(t, "identity", len(strings.TrimPrefix(term.Identity(), "pod_")), 36)
		want(t, "claim", decodeLease(held).claim, claim{term.Identity(), 16 * time.Second, began.UnixMicro(), began.Add(2 * time.Second).UnixMicro(), 5})
		want(t, "metadata", held.Labels["theirs"]+held.Annotations["note"]+held.Labels["ours"], "123")

		must(t, term.Release(ctx))
		now := time.Now().UnixMicro()
		want(t, "released claim", decodeLease(get[*coordinationv1.Lease](s, leasePath)).claim, claim{"", time.Second, now, now, 5})
		must(t, e.Close(ctx))
		event := "LeaderElection Lease " + term.Identity()
		want(t, "events", strings.Join(s.eventMessages(), ", "), event+" became leader, "+event+" stopped leading")
		want(t, "errors logged", len(log.matching(`"error"`)), 0)
	})
}

func TestLeaseWritesCompareAndSwap(t *testing.T) {
	withAPIServer(t, func(t *testing.T, s *apiServer) {
		conn, err := newCluster(s.config(), Options{Namespace: "ns", Name: "operator"}).connect(t.Context())
		must(t, err)
		do := func(v verb, base record) (record, error) {
			return conn.stores[0].do(t.Context(), &request{verb: v, base: base, by: "me", claim: claim{holder: string(v)}})
		}
		first, err := do(verbAcquire, record{})
		must(t, err)
		_, err = do(verbAcquire, record{})
		want(t, "a second create fails", apierrors.IsAlreadyExists(err), true)

		fenced, err := do(verbFence, first)
		must(t, err)
		want(t, "claim after a fence", fenced.claim, first.claim)
		want(t, "fence", get[*coordinationv1.Lease](s, leasePath).Annotations[fenceAnnotation], "me")
		_, err = do(verbRenew, first)
		want(t, "a fenced write conflicts", apierrors.IsConflict(err), true)

		s.remove(leasePath)
		_, err = do(verbRenew, fenced)
		want(t, "a write on a deleted Lease conflicts", apierrors.IsConflict(err), true)
	})
}

func TestOddLeasesAreNotTakenEarly(t *testing.T) {
	for name, c := range map[string]struct {
		spec coordinationv1.LeaseSpec
		wait time.Duration
		log  string
	}{
		"empty":            {coordinationv1.LeaseSpec{}, 0, "Lease acquired"},
		"only a holder":    {coordinationv1.LeaseSpec{HolderIdentity: new("x")}, 15 * time.Second, "no lease duration: assuming 15s"},
		"a 100 kB holder":  {coordinationv1.LeaseSpec{HolderIdentity: new(strings.Repeat("é", 50_000))}, 15 * time.Second, "(100000 bytes)"},
		"most transitions": {coordinationv1.LeaseSpec{LeaseTransitions: new(int32(math.MaxInt32))}, 0, "Lease acquired"},
		"renewed long ago": {
			coordinationv1.LeaseSpec{HolderIdentity: new("x"), LeaseDurationSeconds: new(int32(30)), RenewTime: &metav1.MicroTime{Time: time.Unix(0, 0)}},
			30 * time.Second, "lease duration of 30s",
		},
		"a huge duration": {coordinationv1.LeaseSpec{HolderIdentity: new("x"), LeaseDurationSeconds: new(int32(math.MaxInt32))}, 50 * time.Second, "596523h"},
	} {
		t.Run(name, func(t *testing.T) {
			withAPIServer(t, func(t *testing.T, s *apiServer) {
				s.put(leasePath, &coordinationv1.Lease{Spec: c.spec})
				e, ctx, log := s.elector(t, Options{Profile: Kubernetes, AcquireTimeout: 50 * time.Second})
				began := time.Now()
				_, err := e.Campaign(ctx)
				want(t, "wait", time.Since(began), c.wait)
				want(t, "timed out", err != nil, c.wait == 50*time.Second)
				log.wantOnce(t, c.log)
				if decodeLease(get[*coordinationv1.Lease](s, leasePath)).transitions < 0 {
					t.Error("the transitions are negative, which the server refuses")
				}
			})
		})
	}
}

func TestLeaderRecreatesADeletedLeaseAtOnce(t *testing.T) {
	withAPIServer(t, func(t *testing.T, s *apiServer) {
		e, ctx, _ := s.elector(t, plain)
		term, err := e.Campaign(ctx)
		must(t, err)
		time.Sleep(time.Second)
		s.remove(leasePath)
		time.Sleep(hop)
		want(t, "holder", *get[*coordinationv1.Lease](s, leasePath).Spec.HolderIdentity, term.Identity())
		must(t, term.Err())
	})
}

func TestRetryAfterReachesTheMachine(t *testing.T) {
	withAPIServer(t, func(t *testing.T, s *apiServer) {
		began := time.Now()
		s.intercept = func(w http.ResponseWriter, req *http.Request) bool {
			throttle := req.Method == http.MethodPost && time.Now().Equal(began)
			if throttle {
				w.Header().Set("Retry-After", "3")
				http.Error(w, "Too many requests, please try again later.", http.StatusTooManyRequests)
			}
			return throttle
		}
		e, ctx, log := s.elector(t, plain)
		_, err := e.Campaign(ctx)
		must(t, err)
		want(t, "wait", time.Since(began), 3*time.Second)
		want(t, "time left", e.Status().Remaining, 10*time.Second)
		log.wantOnce(t, "Request for the lock failed")
	})
}

func TestStalledConnectionsAreReplaced(t *testing.T) {
	withAPIServer(t, func(t *testing.T, s *apiServer) {
		e, ctx, _ := s.elector(t, plain)
		term, err := e.Campaign(ctx)
		must(t, err)
		time.Sleep(time.Second)

		var stalled []context.Context
		s.locked(func() {
			s.dials = 0
			s.intercept = func(_ http.ResponseWriter, req *http.Request) bool {
				s.locked(func() { stalled = append(stalled, req.Context()) })
				<-req.Context().Done()
				return true
			}
		})
		time.Sleep(8500 * time.Millisecond)
		s.locked(func() { s.intercept, s.dials = nil, 0 })
		time.Sleep(15 * time.Second)
		must(t, term.Err())
		s.locked(func() {
			want(t, "dials: one for the watch, one for the rest", s.dials, 2)
			for _, request := range stalled {
				wantError(t, request.Err(), "canceled")
			}
		})
	})
}
