package drill

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// cleanUpTimeout bounds each step of cleaning up, which goes on after Ctrl-C.
const cleanUpTimeout = time.Minute

// ours reports whether a replica has tried to hold a Lease under this identity.
func ours(identity string, requests []proxy.Request) bool {
	return slices.ContainsFunc(requests, func(r proxy.Request) bool { return r.Sent.Holder() == identity || r.Stored.Holder() == identity })
}

// checkNoRival fails if a process outside the drill holds the Lease that the replicas
// want. Its requests are not in the record, so any judgement would be wrong.
func (c *cluster) checkNoRival(ctx context.Context, recorded func(...proxy.Match) []proxy.Request) error {
	requests := recorded(judge.OnLease)
	wanted := judge.Elections(requests)
	if len(wanted) == 0 {
		wanted = leasesOf(requests)
	}
	for _, name := range wanted {
		lease, err := c.client.CoordinationV1().Leases(name.Namespace).Get(ctx, name.Name, metav1.GetOptions{})
		if err != nil {
			continue
		}
		// The record is read again, because a replica may have won in the meantime.
		if holder := ptr.Deref(lease.Spec.HolderIdentity, ""); holder != "" && !ours(holder, recorded(judge.OnLease)) {
			return fmt.Errorf("the Lease %s is held by \"%s\", which is not a replica of this drill. Stop that copy of the operator, or use another Lease",
				plain.Line(name.String()), plain.Line(holder))
		}
	}
	return nil
}

func leasesOf(requests []proxy.Request) (names []types.NamespacedName) {
	for _, r := range requests {
		if name := judge.LeaseOf(r); judge.OnLease(r) && name.Name != "" && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// tidy frees the Leases of replicas that have ended, and notes what else they wrote.
func (c *cluster) tidy(ctx context.Context, requests []proxy.Request) {
	if c.own != nil && ctx.Err() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	writes := slices.DeleteFunc(requests, proxy.Not(proxy.Write))
	for _, w := range writes {
		if judge.Work(w) && proxy.Succeeded(w) {
			c.written[plain.Line(w.Resource)] = true
		}
	}
	for _, name := range leasesOf(writes) {
		err := retry.RetryOnConflict(retry.DefaultBackoff, func() error { return c.free(ctx, name, writes) })
		if err != nil && !apierrors.IsNotFound(err) {
			fmt.Fprintln(c.progress, plain.Line(fmt.Sprintf("Cannot free the Lease %s: %v", name, err)))
		}
	}
}

// free deletes a Lease that a replica has created, and releases one that was there before.
func (c *cluster) free(ctx context.Context, name types.NamespacedName, writes []proxy.Request) error {
	leases := c.client.CoordinationV1().Leases(name.Namespace)
	lease, err := leases.Get(ctx, name.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	holder := ptr.Deref(lease.Spec.HolderIdentity, "")
	created := slices.ContainsFunc(writes, func(w proxy.Request) bool {
		return w.Status == http.StatusCreated && w.Stored.Lease != nil && w.Stored.Lease.UID == lease.UID
	})
	switch {
	case holder != "" && !ours(holder, writes):
	case created:
		err = leases.Delete(ctx, name.Name, *metav1.NewRVDeletionPrecondition(lease.ResourceVersion))
	case holder != "":
		lease.Spec.HolderIdentity, lease.Spec.LeaseDurationSeconds = new(""), new(int32(1))
		_, err = leases.Update(ctx, lease, metav1.UpdateOptions{})
	}
	return err
}

// close stops the drill's own control plane. From another cluster it removes what the
// drill has created, and says what remains.
func (c *cluster) close(ctx context.Context) {
	if c.own != nil {
		if err := c.own.Stop(); err != nil {
			fmt.Fprintf(c.progress, "Cannot delete the control plane's files: %v\n", err)
		}
		return
	}
	if c.applier == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	total, remaining := c.applier.CleanUp(ctx)
	if total > 0 {
		fmt.Fprintf(c.progress, "Deleted %d of the %s that the drill created.\n", total-len(remaining), plain.Count(total, "object"))
	}
	const shown = 10
	for _, line := range remaining[:min(shown, len(remaining))] {
		fmt.Fprintln(c.progress, "  Not deleted:", line)
	}
	if len(remaining) > shown {
		fmt.Fprintf(c.progress, "  Not deleted: %d more.\n", len(remaining)-shown)
	}
	if len(c.written) > 0 {
		fmt.Fprintf(c.progress, "The drill does not undo the operator's own writes, which were to: %s.\n", strings.Join(slices.Sorted(maps.Keys(c.written)), ", "))
	}
}
