package store

import (
	"testing"

	"go.uber.org/goleak"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/fakeapi"
)

const (
	leasePath  = "/apis/coordination.k8s.io/v1/namespaces/ns/leases/operator"
	legacyPath = "/api/v1/namespaces/ns/configmaps/old"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestLeaseWritesCompareAndSwap(t *testing.T) {
	fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
		conn, err := NewCluster(s.Config(), Config{Namespace: "ns", LeaseName: "operator"}).Connect(t.Context())
		check.NoError(t, err)
		do := func(v election.Verb, base election.Record) (election.Record, error) {
			return conn.Stores[0].Do(t.Context(), &election.Request{Verb: v, Base: base, Sender: "me", Claim: election.Claim{Holder: string(v)}})
		}
		first, err := do(election.Acquire, election.Record{})
		check.NoError(t, err)
		_, err = do(election.Acquire, election.Record{})
		check.Equal(t, "a second create fails", apierrors.IsAlreadyExists(err), true)

		fenced, err := do(election.Invalidate, first)
		check.NoError(t, err)
		check.Equal(t, "claim after a fence", fenced.Claim, first.Claim)
		check.Equal(t, "fence", fakeapi.Get[*coordinationv1.Lease](s, leasePath).Annotations[fenceAnnotation], "me")
		_, err = do(election.Renew, first)
		check.Equal(t, "a fenced write conflicts", apierrors.IsConflict(err), true)

		s.Remove(leasePath)
		_, err = do(election.Renew, fenced)
		check.Equal(t, "a write on a deleted Lease conflicts", apierrors.IsConflict(err), true)
	})
}

func TestLegacyLockWithOddTimesCanBeFenced(t *testing.T) {
	fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
		const annotation = `{"holderIdentity":"x","renewTime":"9999-12-31T23:59:59-12:00"}`
		s.Put(legacyPath, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{leaderAnnotation: annotation}}})
		conn, err := NewCluster(s.Config(), Config{Namespace: "ns", LegacyConfigMap: "old"}).Connect(t.Context())
		check.NoError(t, err)
		base, err := conn.Stores[1].Do(t.Context(), &election.Request{Verb: election.Read})
		check.NoError(t, err)
		_, err = conn.Stores[1].Do(t.Context(), &election.Request{Verb: election.Invalidate, Base: base, Sender: "me"})
		check.NoError(t, err)
		check.Equal(t, "record", fakeapi.Get[*corev1.ConfigMap](s, legacyPath).Annotations[leaderAnnotation], annotation)
	})
}
