package harness

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
)

// LeaseName is the name of the Lease that replicas are told to use.
const LeaseName = "mirror"

// DeploymentOptions configure a deployment. The zero value is ready for use.
type DeploymentOptions struct {
	// LeaseVerbs are what replicas may do with Leases. Nil means get, watch,
	// create and update.
	LeaseVerbs []string
}

// A Deployment is one installation of the mirror job: namespaces of its own, a
// ServiceAccount, sources and replicas. Any number can share one control plane.
// Its methods are safe for concurrent use.
type Deployment struct {
	// Namespace holds the Lease and the sources. Copies go to Target.
	Namespace, Target string
	// Recorder has the requests of every replica, and those of Outsider.
	Recorder *proxy.Recorder
	// Outsider is an administrator's client whose writes the checker knows of.
	Outsider kubernetes.Interface
	// Account is the replicas' ServiceAccount, with no proxy in between.
	Account *rest.Config

	// ControlPlane is where the deployment runs.
	ControlPlane *controlplane.ControlPlane

	outsiderProxy *proxy.Proxy

	// editing is held for each edit, so that versions reach the server in order.
	editing sync.Mutex
	version int

	populated atomic.Int64

	mu       sync.Mutex
	replicas []*replica.Replica
}

// NewDeployment creates a deployment with no source and no replica. Call Close afterwards.
func NewDeployment(ctx context.Context, cp *controlplane.ControlPlane, opts DeploymentOptions) (_ *Deployment, err error) {
	namespaces := cp.Client().CoreV1().Namespaces()
	home, err := namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "mirror-"}}, metav1.CreateOptions{})
	if err != nil {
		return nil, err
	}
	d := &Deployment{Namespace: home.Name, Target: home.Name + "-copies", Recorder: &proxy.Recorder{}, ControlPlane: cp}
	if _, err := namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: d.Target}}, metav1.CreateOptions{}); err != nil {
		return nil, err
	}
	if d.Account, err = cp.ServiceAccount(ctx, d.Namespace, account); err != nil {
		return nil, err
	}
	if err := d.grantMirrorJob(ctx, opts.LeaseVerbs); err != nil {
		return nil, err
	}

	if d.outsiderProxy, err = proxy.Start(history.Outsider, cp.Config(), d.Recorder); err != nil {
		return nil, err
	}
	if d.Outsider, err = kubernetes.NewForConfig(d.outsiderProxy.Config()); err != nil {
		return nil, errors.Join(err, d.outsiderProxy.Close())
	}
	return d, nil
}

// Add prepares a replica without starting it, so that faults can be injected
// first. It logs JSON, serves on free loopback ports and campaigns for LeaseName,
// unless args say otherwise.
func (d *Deployment) Add(ctx context.Context, name string, program Program, args ...string) (*replica.Replica, error) {
	path, err := program.Build(ctx)
	if err != nil {
		return nil, err
	}
	r, err := replica.New(name, replica.Spec{Path: path, Namespace: d.Namespace, Args: append([]string{
		"--logging-format=json",
		"--metrics-bind-address=127.0.0.1:0",
		"--health-probe-bind-address=127.0.0.1:0",
		"--leader-elect-resource-name=" + LeaseName,
	}, args...)}, d.Account, d.Recorder)
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.replicas = append(d.replicas, r)
	return r, nil
}

// Start is Add followed by [replica.Replica.Start].
func (d *Deployment) Start(ctx context.Context, name string, program Program, args ...string) (*replica.Replica, error) {
	r, err := d.Add(ctx, name, program, args...)
	if err != nil {
		return nil, err
	}
	return r, r.Start()
}

// Replicas returns every replica that was added, running or not.
func (d *Deployment) Replicas() []*replica.Replica {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.replicas)
}

// History returns what has been recorded so far, for the checker.
func (d *Deployment) History() MirrorHistory {
	h := history.History{
		Requests: d.Recorder.Requests(), Namespace: d.Namespace, Lease: LeaseName,
		ProvenDead: map[string]time.Time{}, RenewDeadlines: map[string]time.Duration{},
	}
	for _, r := range d.Replicas() {
		if at, ok := r.Crashed(); ok {
			h.ProvenDead[r.Name] = at
		}
		for _, arg := range r.Spec.Args {
			if value, ok := strings.CutPrefix(arg, renewDeadlineFlag); ok {
				// A replica that is given a bad value exits before it campaigns.
				h.RenewDeadlines[r.Name], _ = time.ParseDuration(value)
			}
		}
	}
	return MirrorHistory{h}
}

// Close kills the replicas and stops the proxies. The objects stay on the
// server. It returns an error if a replica reported a data race.
func (d *Deployment) Close() error {
	var errs []error
	for _, r := range d.Replicas() {
		errs = append(errs, r.Close())
	}
	return errors.Join(append(errs, d.outsiderProxy.Close())...)
}
