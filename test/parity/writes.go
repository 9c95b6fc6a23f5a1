package parity

import (
	"context"
	"math"
	"net/http"
	"net/url"
	"sync/atomic"
	"syscall"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

var writeFaults = []Fault{
	{Name: "a patch times out in a slow webhook", run: abandonedPatch},
	{Name: "a write is answered 502 at TERM", run: uncertainWrite(proxy.FailAndDeliver(http.StatusBadGateway, "bad gateway", landsAfter), deadlineOf)},
	{Name: "a write times out in etcd at TERM", run: uncertainWrite(
		proxy.FailAndDeliver(http.StatusInternalServerError, "etcdserver: request timed out", landsAfter).AsServer(), quietPeriod)},
}

// In abandonedPatch the program gives up on a patch and sends a newer one. The
// server must hear of the cancellation, or the older patch lands last.
func abandonedPatch(tr *trial) time.Duration {
	var slowVersion atomic.Int64
	tr.AdmitCopies(func(ctx context.Context, _ admissionv1.Operation, object *corev1.ConfigMap) *metav1.Status {
		if int64(harness.Version(proxy.Body{ConfigMap: object})) == slowVersion.Load() {
			select {
			case <-time.After(4 * time.Second):
			case <-ctx.Done():
			}
		}
		return nil
	})
	tr.with("--patch-timeout=1s")
	a := tr.Leader("a")
	a.Proxy.Inject(proxy.PassCancellation(), tr.Copy)

	next := harness.Version(a.Works().Sent) + 1
	slowVersion.Store(int64(next))
	slow := func(r proxy.Request) bool { return harness.Version(r.Sent) == next }
	tr.Edit(harness.Source)
	a.Awaits(ever, slow)
	took := tr.resumes()
	a.Proxy.Flush()
	tr.Never("a patch landed after its sender had given up on it", a.Sent, slow, proxy.Succeeded)
	return took
}

const landsAfter = 100 * time.Millisecond

// quietPeriod is how long stepdown promises to wait after the server's own 5xx.
func quietPeriod(proxy.Request) time.Duration { return 500 * time.Millisecond }

// deadlineOf is how long it promises to wait if a proxy has answered, since the server may
// then work on the write until its timeout. A write without one would never be over.
func deadlineOf(write proxy.Request) time.Duration {
	if uri, err := url.ParseRequestURI(write.URI); err == nil {
		if timeout, err := time.ParseDuration(uri.Query().Get("timeout")); err == nil {
			return timeout - time.Second // it began to count a little before the write arrived
		}
	}
	return math.MaxInt64
}

// In uncertainWrite a write that seemed to fail lands a moment later. The adapter must
// leave the promised time between that write and the release.
func uncertainWrite(fault proxy.Fault, promised func(proxy.Request) time.Duration) func(*trial) time.Duration {
	return func(tr *trial) time.Duration {
		a, _ := tr.pair()
		a.Proxy.Inject(fault, tr.Copy)
		tr.Edit(harness.Source)
		a.Awaits(ever, proxy.Faulted)
		took := tr.handOver(a, syscall.SIGTERM)
		for _, write := range tr.Recorder.Requests(a.Sent, tr.Copy, proxy.Faulted) {
			tr.Await(write.Arrived.Add(-1), a.Sent, tr.Copy, proxy.Answered)
			if tr.adapter {
				if gap := a.Awaits(ever, proxy.Release).Arrived.Sub(write.Arrived); gap < promised(write) {
					tr.t.Errorf("it released the Lease %v after %s, want %v or more", gap, write, promised(write))
				}
			}
		}
		return took
	}
}
