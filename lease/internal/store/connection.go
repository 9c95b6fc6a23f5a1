package store

import (
	"context"
	"fmt"
	"math"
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
	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/pacing"
)

const (
	// QPS limits the election's requests. The pacer keeps far below it, so the limit
	// only contains the damage from a bug.
	QPS = 100

	// MaxDuration is the longest lease duration that a lock can store.
	MaxDuration = math.MaxInt32 * time.Second

	// PodNameVariable is the environment variable with the name of this process's
	// Pod. It is set from the downward API, and operator-lib reads it too.
	PodNameVariable = "POD_NAME"
)

// A Config names the lock objects.
type Config struct {
	Namespace, LeaseName, LegacyConfigMap string
	// Labels are added to the Lease.
	Labels map[string]string
}

// A Connection carries the election's requests and no others, so that neither a
// busy operator nor its rate limiter can delay a renewal.
type Connection struct {
	// Stores are those of the Lease and of the legacy lock, in that order.
	Stores    []Store
	PostEvent func(context.Context, *corev1.Event) error
}

// A Cluster makes connections to one cluster's API server.
type Cluster struct {
	rest   *rest.Config
	config Config
	// self is this process's Pod. It is set only for a leader-for-lifetime lock.
	self *metav1.OwnerReference
}

// NewCluster makes no request.
func NewCluster(cfg *rest.Config, config Config) *Cluster {
	cfg = rest.CopyConfig(cfg)
	if cfg.UserAgent == "" {
		cfg.UserAgent = rest.DefaultKubernetesUserAgent()
	}
	cfg.UserAgent += "/leader-election"
	cfg.Timeout = 0 // a timeout would end watches, and each request has its own deadline
	cfg.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(QPS, QPS)
	return &Cluster{rest: cfg, config: config}
}

// clients returns clients with a transport of their own. Every socket that they
// open is closed when lifetime ends.
func (c *Cluster) clients(lifetime context.Context) (*corev1client.CoreV1Client, *coordinationclient.CoordinationV1Client, error) {
	cfg := rest.CopyConfig(c.rest)
	dial := cfg.Dial
	if dial == nil {
		dial = (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext
	}
	// Setting Dial also keeps client-go from sharing the transport with other clients.
	cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(lifetime, cancel)()
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &hookedConn{conn, context.AfterFunc(lifetime, func() { _ = conn.Close() })}, nil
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

// A hookedConn cancels the scheduled close of a socket that is closed earlier, so
// that sockets do not pile up in memory during a long outage.
type hookedConn struct {
	net.Conn
	unhook func() bool
}

func (c *hookedConn) Close() error {
	c.unhook()
	return c.Conn.Close()
}

// Connect is a [ConnectFunc].
func (c *Cluster) Connect(lifetime context.Context) (*Connection, error) {
	core, coordination, err := c.clients(lifetime)
	if err != nil {
		return nil, err
	}
	return &Connection{
		Stores: []Store{newLeaseStore(coordination.RESTClient(), c.config), newLegacyStore(core, c.config, c.self)},
		PostEvent: func(ctx context.Context, event *corev1.Event) error {
			_, err := core.Events(event.Namespace).Create(ctx, event, metav1.CreateOptions{})
			return err
		},
	}, nil
}

// CoreClient returns a client for the requests that come before the election. Its
// sockets are closed when lifetime ends.
func (c *Cluster) CoreClient(lifetime context.Context) (corev1client.CoreV1Interface, error) {
	core, _, err := c.clients(lifetime)
	return core, err
}

// UseForLifeLock looks up this process's Pod, which later connections make the
// owner of the legacy lock. It retries until ctx ends.
func (c *Cluster) UseForLifeLock(ctx context.Context, pods corev1client.PodInterface, t pacing.Timings) error {
	name := os.Getenv(PodNameVariable)
	for {
		attempt, cancel := context.WithTimeout(ctx, t.RequestTimeout())
		pod, err := pods.Get(attempt, name, metav1.GetOptions{})
		cancel()
		switch {
		case err == nil:
			c.self = &metav1.OwnerReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID}
			return nil
		case apierrors.IsNotFound(err):
			return fmt.Errorf("the Pod %q is not in the Lease's namespace, so it cannot own the for-life lock: set %s from the downward API field metadata.name",
				name, PodNameVariable)
		case ctx.Err() == nil:
			klog.FromContext(ctx).Error(clip.Error(err), "Cannot read this process's Pod", "pod", name)
		}
		if !sleep.For(ctx, t.RetryPeriod/2) {
			return fmt.Errorf("%w: reading the Pod %q: %v", context.Cause(ctx), name, clip.Error(err)) //nolint:errorlint // only the context's cause may decide whether this counts as a cancellation
		}
	}
}
