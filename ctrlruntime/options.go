package ctrlruntime

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/internal/pod"
	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	addressOff = "0"

	// stockShutdown is the stock manager's default GracefulShutdownTimeout.
	stockShutdown = 30 * time.Second

	// briefShutdown is the timeout for a program that asks for no graceful shutdown.
	// With no time at all, the Lease could never be released.
	briefShutdown = 5 * time.Second
)

// A translation copies a manager's options into stepdown's, and collects an error
// for each one that it cannot honour.
type translation struct {
	from     manager.Options
	to       *stepdown.Options
	problems []error
}

func translate(from manager.Options, to *stepdown.Options) error {
	t := &translation{from: from, to: to}
	t.election()
	t.shutdown()
	t.servers()
	return errors.Join(t.problems...)
}

func (t *translation) refuse(conflict bool, why string) {
	if conflict {
		t.problems = append(t.problems, fmt.Errorf("%w: %s", lifecycle.ErrUsage, why))
	}
}

// carry copies one option. It is an error if stepdown already has a different value.
func carry[T comparable](t *translation, option string, from T, to *T) {
	var unset T
	t.refuse(from != unset && *to != unset && from != *to,
		fmt.Sprintf("the manager's %s is %v, but stepdown's options or flags say %v: set only one of them", option, from, *to))
	*to = cmp.Or(*to, from)
}

func (t *translation) election() {
	from, to := &t.from, t.to
	to.LeaderElect = cmp.Or(to.LeaderElect, new(from.LeaderElection || to.Name != ""))
	if !*to.LeaderElect {
		t.refuse(from.LeaderElection, "the manager's LeaderElection is on, but stepdown's options or flags turn the election off: set only one of them")
		return
	}
	if to.Name == "" {
		// The Lease is the manager's, and so are its default timings.
		to.Lease.Profile = cmp.Or(to.Lease.Profile, lease.Kubernetes)
	}

	t.resourceLock()
	carry(t, "LeaderElectionID", from.LeaderElectionID, &to.Name)
	carry(t, "LeaderElectionNamespace", from.LeaderElectionNamespace, &to.Lease.Namespace)
	t.leaseNamespace()
	carry(t, "LeaseDuration", ptr.Deref(from.LeaseDuration, 0), &to.Lease.LeaseDuration)
	carry(t, "RenewDeadline", ptr.Deref(from.RenewDeadline, 0), &to.Lease.RenewDeadline)
	carry(t, "RetryPeriod", ptr.Deref(from.RetryPeriod, 0), &to.Lease.RetryPeriod)
	t.leaseLabels()
	to.LeaseConfig = cmp.Or(from.LeaderElectionConfig, to.LeaseConfig)
}

// resourceLock reduces a lock of the program's own to the options that name the
// same Lease. Electing on any other object would give old and new replicas a leader
// each in a rolling update, so every other lock is refused.
func (t *translation) resourceLock() {
	from := &t.from
	if from.LeaderElectionResourceLockInterface == nil {
		t.refuse(cmp.Or(from.LeaderElectionResourceLock, resourcelock.LeasesResourceLock) != resourcelock.LeasesResourceLock,
			"stepdown elects with a Lease: remove LeaderElectionResourceLock, and name an old ConfigMap lock in Lease.LegacyConfigMap")
		return
	}
	lock, ok := from.LeaderElectionResourceLockInterface.(*resourcelock.LeaseLock)
	if !ok || !sameServer(lock.Client, cmp.Or(from.LeaderElectionConfig, t.to.Config)) {
		t.refuse(true, "LeaderElectionResourceLockInterface is not a LeaseLock on the manager's cluster: "+
			"remove it, and name the Lease in LeaderElectionID and LeaderElectionNamespace, and its cluster in LeaderElectionConfig")
		return
	}
	from.LeaderElectionID, from.LeaderElectionNamespace, from.LeaderElectionLabels = lock.LeaseMeta.Name, lock.LeaseMeta.Namespace, lock.Labels
	t.identity(lock.Identity())
}

// identity carries over a lock's identity, by which others may find the leader's Pod.
// The Lease cannot hold it as it is, because each term needs a name of its own and so
// adds "_" and a UUID. That is harmless if the identity has this form already, as the
// stock manager's has, since its readers then cut it at the first "_".
func (t *translation) identity(identity string) {
	to := &t.to.Lease
	if identity == "" || to.Identity != "" {
		return
	}
	t.refuse(!strings.Contains(identity, "_"), fmt.Sprintf("the LeaseLock has the identity %q, but stepdown adds \"_\" and a UUID to the holder's name in each term: "+
		"set Lease.Identity to it in stepdown's options, once whatever reads the Lease allows for that", identity))
	to.Identity = identity
}

// sameServer reports whether leases is known to talk to the server of cfg.
func sameServer(leases coordinationv1.LeasesGetter, cfg *rest.Config) bool {
	typed, ok := leases.(*coordinationv1.CoordinationV1Client)
	if !ok || cfg == nil {
		return false
	}
	own, err := coordinationv1.NewForConfig(cfg)
	if err != nil {
		return false
	}
	theirs, ours := typed.RESTClient().Get().URL(), own.RESTClient().Get().URL()
	return theirs.Host == ours.Host && theirs.Path == ours.Path
}

// leaseNamespace refuses to move the Lease unasked: in a rolling update from the
// stock manager, old and new replicas would each have one, and both lead.
func (t *translation) leaseNamespace() {
	if !t.from.LeaderElection || t.to.Lease.Namespace != "" {
		return
	}
	pods, own := pod.Namespace(), t.to.Namespace
	t.refuse(pods == "" && own == "" && t.to.Config != nil, "this is not a Pod, so the Lease has no namespace: set LeaderElectionNamespace")
	t.refuse(pods != "" && own != "" && pods != own,
		fmt.Sprintf("the manager's Lease is in the Pod's namespace %s, but stepdown's options or --namespace would put it in %s: set LeaderElectionNamespace", pods, own))
}

func (t *translation) leaseLabels() {
	if len(t.from.LeaderElectionLabels) == 0 {
		return
	}
	merged := labels.Merge(nil, t.to.Lease.Labels) // a copy
	for key, value := range t.from.LeaderElectionLabels {
		own := merged[key]
		carry(t, "Lease label "+key, value, &own)
		merged[key] = own
	}
	t.to.Lease.Labels = merged
}

func (t *translation) shutdown() {
	// The stock manager leaves HUP to the program, which may reload on it.
	t.to.Lifecycle.IgnoreHangup = true

	if t.from.GracefulShutdownTimeout == nil {
		t.to.Lifecycle.ShutdownTimeout = cmp.Or(t.to.Lifecycle.ShutdownTimeout, stockShutdown)
		return
	}
	timeout := *t.from.GracefulShutdownTimeout
	switch {
	case timeout < 0:
		timeout = forever
	case timeout == 0:
		timeout = briefShutdown
	}
	carry(t, "GracefulShutdownTimeout", timeout, &t.to.Lifecycle.ShutdownTimeout)
}

// withoutElectionOrServers turns off the parts of the stock manager that stepdown
// replaces.
func withoutElectionOrServers(opts manager.Options) manager.Options {
	opts.LeaderElection, opts.LeaderElectionConfig = false, nil
	opts.Metrics = ctrlmetrics.Options{BindAddress: addressOff}
	opts.HealthProbeBindAddress, opts.PprofBindAddress = addressOff, addressOff
	return opts
}
