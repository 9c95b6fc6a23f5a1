package lease

import (
	"context"
	"math"
	"net/http"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/fakeapi"
	"github.com/stepdown/stepdown/lease/internal/store"
)

func TestLeaseOnTheWire(t *testing.T) {
	t.Setenv(store.PodNameVariable, "pod")
	fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
		s.Put(leasePath, &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"theirs": "1"}, Annotations: map[string]string{"note": "2"}},
			Spec:       coordinationv1.LeaseSpec{LeaseTransitions: new(int32(4))},
		})
		e, ctx, log := electorOn(t, s, Options{Profile: Kubernetes, LeaseDuration: 15100 * time.Millisecond, Labels: map[string]string{"ours": "3"}})
		began := time.Now()
		term, err := e.Campaign(ctx)
		check.NoError(t, err)
		time.Sleep(3 * time.Second)

		held := fakeapi.Get[*coordinationv1.Lease](s, leasePath)
		check.Equal(t, "identity", len(strings.TrimPrefix(term.Identity(), "pod_")), 36)
		check.Equal(t, "claim", store.DecodeLease(held).Claim, election.Claim{
			Holder: term.Identity(), Duration: 16 * time.Second, Acquired: began.UnixMicro(), Renewed: began.Add(2 * time.Second).UnixMicro(), Transitions: 5,
		})
		check.Equal(t, "metadata", held.Labels["theirs"]+held.Annotations["note"]+held.Labels["ours"], "123")

		check.NoError(t, term.Release(ctx))
		now := time.Now().UnixMicro()
		check.Equal(t, "released claim", store.DecodeLease(fakeapi.Get[*coordinationv1.Lease](s, leasePath)).Claim, election.Claim{Duration: time.Second, Acquired: now, Renewed: now, Transitions: 5})
		check.NoError(t, e.Close(ctx))
		event := "LeaderElection Lease " + term.Identity()
		check.Equal(t, "events", strings.Join(s.EventMessages(), ", "), event+" became leader, "+event+" stopped leading")
		check.Equal(t, "errors logged", len(log.Matching(`"error"`)), 0)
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
			fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
				s.Put(leasePath, &coordinationv1.Lease{Spec: c.spec})
				e, ctx, log := electorOn(t, s, Options{Profile: Kubernetes, AcquireTimeout: 50 * time.Second})
				began := time.Now()
				_, err := e.Campaign(ctx)
				check.Equal(t, "wait", time.Since(began), c.wait)
				check.Equal(t, "timed out", err != nil, c.wait == 50*time.Second)
				log.WantOnce(t, c.log)
				if store.DecodeLease(fakeapi.Get[*coordinationv1.Lease](s, leasePath)).Transitions < 0 {
					t.Error("the transitions are negative, which the server refuses")
				}
			})
		})
	}
}

func TestLeaderRecreatesADeletedLeaseAtOnce(t *testing.T) {
	fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
		e, ctx, _ := electorOn(t, s, plain)
		term, err := e.Campaign(ctx)
		check.NoError(t, err)
		time.Sleep(time.Second)
		s.Remove(leasePath)
		time.Sleep(hop)
		check.Equal(t, "holder", *fakeapi.Get[*coordinationv1.Lease](s, leasePath).Spec.HolderIdentity, term.Identity())
		check.NoError(t, term.Err())
	})
}

func TestRetryAfterIsHonoured(t *testing.T) {
	fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
		began := time.Now()
		s.Intercept = func(w http.ResponseWriter, req *http.Request) bool {
			throttle := req.Method == http.MethodPost && time.Now().Equal(began)
			if throttle {
				w.Header().Set("Retry-After", "3")
				http.Error(w, "Too many requests, please try again later.", http.StatusTooManyRequests)
			}
			return throttle
		}
		e, ctx, log := electorOn(t, s, plain)
		_, err := e.Campaign(ctx)
		check.NoError(t, err)
		check.Equal(t, "wait", time.Since(began), 3*time.Second)
		check.Equal(t, "time left", e.Status().Remaining, 10*time.Second)
		log.WantOnce(t, "Request for the lock failed")
	})
}

func TestStalledConnectionsAreReplaced(t *testing.T) {
	fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
		e, ctx, _ := electorOn(t, s, plain)
		term, err := e.Campaign(ctx)
		check.NoError(t, err)
		time.Sleep(time.Second)

		var stalled []context.Context
		s.Locked(func() {
			s.Dials = 0
			s.Intercept = func(_ http.ResponseWriter, req *http.Request) bool {
				s.Locked(func() { stalled = append(stalled, req.Context()) })
				<-req.Context().Done()
				return true
			}
		})
		time.Sleep(8500 * time.Millisecond)
		s.Locked(func() { s.Intercept, s.Dials = nil, 0 })
		time.Sleep(15 * time.Second)
		check.NoError(t, term.Err())
		s.Locked(func() {
			check.Equal(t, "dials: one for the watch, one for the rest", s.Dials, 2)
			for _, request := range stalled {
				check.Error(t, request.Err(), "canceled")
			}
		})
	})
}
