package lease

import (
	"context"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
)

type leaseStore struct {
	endpoint[*coordinationv1.Lease]
	labels map[string]string
}

func newLeaseStore(client rest.Interface, opts Options) leaseStore {
	return leaseStore{
		endpoint: endpoint[*coordinationv1.Lease]{
			client: client, namespace: opts.Namespace, resource: "leases", name: opts.Name,
			empty:  func() *coordinationv1.Lease { return &coordinationv1.Lease{} },
			decode: decodeLease,
		},
		labels: opts.Labels,
	}
}

func (s leaseStore) do(ctx context.Context, req *request) (record, error) {
	if req.verb == verbRead {
		return s.read(ctx)
	}
	return s.write(ctx, req, func(lease *coordinationv1.Lease) {
		for key, value := range s.labels {
			lease.Labels = with(lease.Labels, key, value)
		}
		lease.Spec.HolderIdentity = new(req.claim.holder)
		lease.Spec.LeaseDurationSeconds = new(int32(req.claim.duration / time.Second))
		lease.Spec.AcquireTime = new(metav1.NewMicroTime(time.UnixMicro(req.claim.acquired)))
		lease.Spec.RenewTime = new(metav1.NewMicroTime(time.UnixMicro(req.claim.renewed)))
		lease.Spec.LeaseTransitions = new(req.claim.transitions)
	})
}

func decodeLease(lease *coordinationv1.Lease) record {
	return record{claim: claim{
		holder:      ptr.Deref(lease.Spec.HolderIdentity, ""),
		duration:    time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0)) * time.Second,
		acquired:    ptr.Deref(lease.Spec.AcquireTime, metav1.MicroTime{}).UnixMicro(),
		renewed:     ptr.Deref(lease.Spec.RenewTime, metav1.MicroTime{}).UnixMicro(),
		transitions: ptr.Deref(lease.Spec.LeaseTransitions, 0),
	}}
}
