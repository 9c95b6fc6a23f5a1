package lease

import (
	"context"
	"fmt"
	"net"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/sleep"
)

// The limiter is there only to contain a runaway. The machine paces itself.
const (
	electionQPS   = 100
	electionBurst = 100
)

// A connection carries the election's traffic and no other, so that neither a
// busy operator nor its rate limiter can delay a renewal.
type connection struct {
	// stores are those of the Lease and of the legacy lock, in that order.
	stores    []store
	postEvent func(context.Context, *corev1.Event) error
}

// A cluster makes connections to one API server.
type cluster struct {
	rest *rest.Config
	opts Options
	self *metav1.OwnerReference
}

func newCluster(cfg *rest.Config, opts Options) *cluster {
	cfg = rest.CopyConfig(cfg)
	if cfg.UserAgent == "" {
		cfg.UserAgent = rest.DefaultKubernetesUserAgent()
	}
	cfg.UserAgent += "/leader-election"
	cfg.Timeout = 0 // it would cut watches short; each request has a context
	cfg.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(electionQPS, electionBurst)
	return &cluster{rest: cfg, opts: opts}
}

// clients dials nothing yet. Whatever they dial is closed when life ends.
func (c *cluster) clients(life context.Context) (*corev1client.CoreV1Client, *coordinationclient.CoordinationV1Client, error) {
	cfg := rest.CopyConfig(c.rest)
	dial := cfg.Dial
	if dial == nil {
		dial = (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext
	}
	// Setting Dial is also what keeps client-go from sharing the connection.
	cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(life, cancel)()
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &hookedConn{conn, context.AfterFunc(life, func() { _ = conn.Close() })}, nil
	}

	httpClient, err := rest.HTTPClientFor(cfg)
	if err != nil {
		return nil, nil, fmt.Errorf("making the election's client: %w", err)
	}
	core, err := corev1client.NewForConfigAndClient(cfg, httpClient)
	if err != nil {
		return nil, nil, fmt.Errorf("making the election's client: %w", err)
	}
	coordination, err := coordinationclient.NewForConfigAndClient(cfg, httpClient)
	return core, coordination, err
}

type hookedConn struct {
	net.Conn
	unhook func() bool
}

func (c *hookedConn) Close() error {
	c.unhook()
	return c.Conn.Close()
}

func (c *cluster) connect(life context.Context) (*connection, error) {
	core, coordination, err := c.clients(life)
	if err != nil {
		return nil, err
	}
	return &connection{
		stores: []store{newLeaseStore(coordination.RESTClient(), c.opts), newLegacyStore(core, c.opts, c.self)},
		postEvent: func(ctx context.Context, event *corev1.Event) error {
			_, err := core.Events(event.Namespace).Create(ctx, event, metav1.CreateOptions{})
			return err
		},
	}, nil
}

// survey learns what the election needs to know before its first request.
func (c *cluster) survey(ctx context.Context) (timings, error) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	core, _, err := c.clients(ctx)
	if err != nil {
		return timings{}, err
	}
	t, err := chooseTimings(ctx, c.opts, core.RESTClient())
	if err == nil && c.opts.LegacyStyle == ForLife {
		c.self, err = findSelf(ctx, core.Pods(c.opts.Namespace), t)
	}
	return t, err
}

// findSelf returns a reference to this process's Pod.
func findSelf(ctx context.Context, pods corev1client.PodInterface, t timings) (*metav1.OwnerReference, error) {
	name := os.Getenv(podNameVariable)
	for {
		attempt, cancel := context.WithTimeout(ctx, t.attemptTimeout())
		pod, err := pods.Get(attempt, name, metav1.GetOptions{})
		cancel()
		switch {
		case err == nil:
			return &metav1.OwnerReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID}, nil
		case apierrors.IsNotFound(err):
			return nil, fmt.Errorf("the Pod %q is not in the Lease's namespace, so it cannot own the %s lock: set %s from the downward API field metadata.name",
				name, ForLife, podNameVariable)
		case ctx.Err() == nil:
			klog.FromContext(ctx).Error(clipError(err), "Cannot read this process's Pod", "pod", name)
		}
		if !sleep.For(ctx, t.retry/2) {
			return nil, fmt.Errorf("%w: reading the Pod %q: %v", context.Cause(ctx), name, clipError(err)) //nolint:errorlint // the cause alone decides whether this was a stop
		}
	}
}
