package store

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net"
	"net/http"
	"os"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/bypass"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/election"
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
	Pods      Pods
	PostEvent func(context.Context, *corev1.Event) error
	// MayUpdateLease asks the server's authorizer, and changes nothing.
	MayUpdateLease func(context.Context) (bool, error)
}

// A Cluster makes connections to one cluster's API server.
type Cluster struct {
	rest   *rest.Config
	config Config
	// userAgent is the program's own, without the election's suffix.
	userAgent string
	// self is this process's Pod. It is set only for a leader-for-life lock.
	self *metav1.OwnerReference
}

// NewCluster makes no request.
func NewCluster(cfg *rest.Config, config Config) *Cluster {
	cfg = bypass.Exempt(cfg)
	if cfg.UserAgent == "" {
		cfg.UserAgent = rest.DefaultKubernetesUserAgent()
	}
	userAgent := cfg.UserAgent
	cfg.UserAgent += "/leader-election"
	cfg.Timeout = 0 // a timeout would end watches, and each request has its own deadline
	cfg.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(QPS, QPS)
	return &Cluster{rest: cfg, config: config, userAgent: userAgent}
}

// httpClient returns a client with a transport of its own. Every socket that it opens
// is closed when lifetime ends.
func (c *Cluster) httpClient(lifetime context.Context) (*http.Client, error) {
	cfg := rest.CopyConfig(c.rest)
	if cfg.Transport != nil {
		cfg.Transport = shareTransport(lifetime, cfg.Transport)
	}
	dial := cfg.Dial
	if dial == nil {
		dial = (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext
	}
	// client-go's cache of transports keeps Dial for as long as the transport is in use. If
	// Dial held the values of lifetime, which lead back to the transport, that would be
	// for ever.
	open, closeAll := context.WithCancel(context.Background())
	context.AfterFunc(lifetime, closeAll)

	// Setting Dial also keeps client-go from sharing the transport with other clients.
	cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(open, cancel)()
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &hookedConn{conn, context.AfterFunc(open, func() { _ = conn.Close() })}, nil
	}

	client, err := rest.HTTPClientFor(cfg)
	if err != nil {
		return nil, fmt.Errorf("making the election's client: %w", err)
	}
	return client, nil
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
	client, err := c.httpClient(lifetime)
	if err != nil {
		return nil, err
	}
	core, coreErr := corev1client.NewForConfigAndClient(c.rest, client)
	coordination, coordinationErr := coordinationclient.NewForConfigAndClient(c.rest, client)
	authorization, authorizationErr := authorizationclient.NewForConfigAndClient(c.rest, client)
	if err := cmp.Or(coreErr, coordinationErr, authorizationErr); err != nil {
		return nil, fmt.Errorf("making the election's client: %w", err)
	}
	return &Connection{
		Stores: []Store{newLeaseStore(coordination.RESTClient(), c.config), newLegacyStore(core, c.config, c.self)},
		Pods:   podStore{core.RESTClient()},
		PostEvent: func(ctx context.Context, event *corev1.Event) error {
			_, err := core.Events(event.Namespace).Create(ctx, event, metav1.CreateOptions{})
			return err
		},
		MayUpdateLease: func(ctx context.Context) (bool, error) {
			review := &authorizationv1.SelfSubjectAccessReview{}
			review.Spec.ResourceAttributes = &authorizationv1.ResourceAttributes{
				Verb: "update", Group: coordinationv1.GroupName, Resource: "leases", Namespace: c.config.Namespace, Name: c.config.LeaseName,
			}
			review, err := authorization.SelfSubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
			return err == nil && review.Status.Allowed, err
		},
	}, nil
}

// SharesTransport reports whether the config has a custom Transport, in which case a
// Connection has no sockets of its own.
func (c *Cluster) SharesTransport() bool { return c.rest.Transport != nil }

// WatchLeaseOver watches the Lease through one of the program's own transports. It
// adds the election's credentials, so use it only for the election's server.
func (c *Cluster) WatchLeaseOver(ctx context.Context, transport http.RoundTripper, seen func(version string)) error {
	cfg := rest.CopyConfig(c.rest)
	cfg.UserAgent = c.userAgent + "/connection-check"
	cfg.WrapTransport = nil // transport has the program's wrappers already
	cfg.RateLimiter, cfg.QPS = nil, -1
	transport, err := rest.HTTPWrappersForConfig(cfg, transport)
	if err != nil {
		return err
	}
	client, err := coordinationclient.NewForConfigAndClient(cfg, &http.Client{Transport: transport})
	if err != nil {
		return err
	}
	lease := newLeaseStore(client.RESTClient(), c.config)
	// The watch should last as long as its connection, because a second one may not get
	// a stream on the same connection.
	lease.watchSeconds = new(int64(365 * 24 * time.Hour / time.Second))
	return lease.Watch(ctx, func(r election.Record) { seen(r.Version) })
}

// CoreClient returns a client for the requests that come before the election. Its
// sockets are closed when lifetime ends.
func (c *Cluster) CoreClient(lifetime context.Context) (corev1client.CoreV1Interface, error) {
	client, err := c.httpClient(lifetime)
	if err != nil {
		return nil, err
	}
	return corev1client.NewForConfigAndClient(c.rest, client)
}

// getPod uses a new connection each time, so that retries do not stay on a broken server.
func (c *Cluster) getPod(ctx context.Context, name string, timeout time.Duration) (*corev1.Pod, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	core, err := c.CoreClient(ctx)
	if err != nil {
		return nil, err
	}
	return core.Pods(c.config.Namespace).Get(ctx, name, metav1.GetOptions{})
}

// UseForLifeLock looks up this process's Pod, which later connections make the
// owner of the legacy lock. It retries until ctx ends.
func (c *Cluster) UseForLifeLock(ctx context.Context, t pacing.Timings) error {
	name := os.Getenv(PodNameVariable)
	for {
		pod, err := c.getPod(ctx, name, t.RequestTimeout())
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
