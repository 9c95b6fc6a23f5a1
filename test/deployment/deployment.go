// Package deployment sets up the mirror job on a control plane: namespaces of
// its own, a ServiceAccount, sources, and replicas that each reach the server
// through their own proxy. Any number can share one control plane.
package deployment

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/test/controlplane"
	"github.com/stepdown/stepdown/test/history"
	"github.com/stepdown/stepdown/test/proxy"
)

// LeaseName is the name of the Lease that replicas are told to use.
const LeaseName = "mirror"

// Options configure a deployment. The zero value is ready for use.
type Options struct {
	// LeaseVerbs are what replicas may do with Leases. Nil means get, watch,
	// create and update.
	LeaseVerbs []string
}

// A Deployment is one installation of an operator. Its methods are safe for
// concurrent use.
type Deployment struct {
	// Namespace holds the Lease and the sources. Copies go to Target.
	Namespace, Target string
	// Recorder has the requests of every replica, and those of Outsider.
	Recorder *proxy.Recorder
	// Outsider is an administrator's client whose writes the checker knows of.
	Outsider kubernetes.Interface
	// Account is the replicas' ServiceAccount, with no proxy in between.
	Account *rest.Config

	outsiderProxy *proxy.Proxy

	// editing makes the order of the versions that of the writes.
	editing sync.Mutex
	version int

	mu       sync.Mutex
	replicas []*Replica
}

// New creates a deployment with no source and no replica. Call Close afterwards.
func New(ctx context.Context, cp *controlplane.ControlPlane, opts Options) (_ *Deployment, err error) {
	namespaces := cp.Client().CoreV1().Namespaces()
	home, err := namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "mirror-"}}, metav1.CreateOptions{})
	if err != nil {
		return nil, err
	}
	d := &Deployment{Namespace: home.Name, Target: home.Name + "-copies", Recorder: &proxy.Recorder{}}
	if _, err := namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: d.Target}}, metav1.CreateOptions{}); err != nil {
		return nil, err
	}
	if d.Account, err = cp.ServiceAccount(ctx, d.Namespace, account); err != nil {
		return nil, err
	}
	if err := d.grant(ctx, cp.Client(), opts.LeaseVerbs); err != nil {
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

// History returns what has been recorded so far, for the checker.
func (d *Deployment) History() history.History {
	h := history.History{Requests: d.Recorder.Requests(), Namespace: d.Namespace, Lease: LeaseName, ProvenDead: map[string]time.Time{}}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, r := range d.replicas {
		if !r.provenDead.IsZero() {
			h.ProvenDead[r.Name] = r.provenDead
		}
	}
	return h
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
