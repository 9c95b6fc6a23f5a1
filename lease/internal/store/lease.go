package store

import (
	"context"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	"github.com/stepdown/stepdown/lease/internal/election"
)

// A leaseStore keeps a claim in the spec of a Lease, as client-go does.
type leaseStore struct {
	endpoint[*coordinationv1.Lease]
	labels map[string]string
}

func newLeaseStore(client rest.Interface, cfg Config) leaseStore {
	return leaseStore{
		endpoint: endpoint[*coordinationv1.Lease]{
			client: client, namespace: cfg.Namespace, resource: "leases", name: cfg.LeaseName,
			empty:  func() *coordinationv1.Lease { return &coordinationv1.Lease{} },
			decode: DecodeLease,
		},
		labels: cfg.Labels,
	}
}

func (s leaseStore) Do(ctx context.Context, req *election.Request) (election.Record, error) {
	if req.Verb == election.Read {
		return s.read(ctx)
	}
	return s.write(ctx, req, func(lease *coordinationv1.Lease) {
		lease.Annotations = withNote(lease.Annotations, req.Note)
		for key, value := range s.labels {
			lease.Labels = withEntry(lease.Labels, key, value)
		}
		lease.Spec.HolderIdentity = new(req.Claim.Holder)
		lease.Spec.LeaseDurationSeconds = new(int32(req.Claim.Duration / time.Second))
		lease.Spec.AcquireTime = new(metav1.NewMicroTime(time.UnixMicro(req.Claim.Acquired)))
		lease.Spec.RenewTime = new(metav1.NewMicroTime(time.UnixMicro(req.Claim.Renewed)))
		lease.Spec.LeaseTransitions = new(req.Claim.Transitions)
	})
}

// DecodeLease returns a record with the claim and the note in lease.
func DecodeLease(lease *coordinationv1.Lease) election.Record {
	note, badNote := decodeNote(lease.Annotations)
	return election.Record{Note: note, BadNote: badNote, Claim: election.Claim{
		Holder:      ptr.Deref(lease.Spec.HolderIdentity, ""),
		Duration:    time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0)) * time.Second,
		Acquired:    ptr.Deref(lease.Spec.AcquireTime, metav1.MicroTime{}).UnixMicro(),
		Renewed:     ptr.Deref(lease.Spec.RenewTime, metav1.MicroTime{}).UnixMicro(),
		Transitions: ptr.Deref(lease.Spec.LeaseTransitions, 0),
	}}
}
