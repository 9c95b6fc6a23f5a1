package ctrlruntime

import (
	"context"
	"errors"
	"flag"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/internal/pod"
	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/metricsserver"
)

func TestManagersOptionsCarryOver(t *testing.T) {
	var got stepdown.Options
	err := translate(manager.Options{
		LeaderElection: true, LeaderElectionID: "1a2b.example.com", LeaderElectionNamespace: "locks",
		LeaseDuration: new(3 * time.Minute), RenewDeadline: new(2 * time.Minute), RetryPeriod: new(time.Minute),
		GracefulShutdownTimeout: new(time.Second),
		Metrics:                 ctrlmetrics.Options{BindAddress: ":8443"}, HealthProbeBindAddress: ":8081",
	}, &got)
	want := stepdown.Options{
		Name: "1a2b.example.com", LeaderElect: new(true),
		Lease:     lease.Options{Namespace: "locks", Profile: lease.Kubernetes, LeaseDuration: 3 * time.Minute, RenewDeadline: 2 * time.Minute, RetryPeriod: time.Minute},
		Lifecycle: lifecycle.Options{ShutdownTimeout: time.Second, IgnoreHangup: true},
		Metrics:   metricsserver.Options{MetricsAddress: ":8443", ProbeAddress: ":8081", Gatherer: metrics.Registry},
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v (%v)\nwant %+v", got, err, want)
	}
}

func TestElectionIsOffOnlyIfNobodyAsksForIt(t *testing.T) {
	var flags stepdown.Options
	flags.AddFlags(flag.NewFlagSet("", flag.ContinueOnError))
	for name, c := range map[string]struct {
		own  stepdown.Options
		want bool
	}{
		"nothing":            {stepdown.Options{}, false},
		"only other options": {stepdown.Options{Lease: lease.Options{StateDir: "state"}}, false},
		"a name":             {stepdown.Options{Name: "web"}, true},
		"a name, turned off": {stepdown.Options{Name: "web", LeaderElect: new(false)}, false},
		"the flags":          {flags, true},
	} {
		if err := translate(manager.Options{LeaderElectionID: "web"}, &c.own); err != nil || *c.own.LeaderElect != c.want {
			t.Errorf("with %s: got %v and %v, want %v", name, *c.own.LeaderElect, err, c.want)
		}
	}
}

func TestLeaseLabelsAreMerged(t *testing.T) {
	own := stepdown.Options{Lease: lease.Options{Labels: map[string]string{"team": "shop"}}}
	err := translate(manager.Options{LeaderElection: true, LeaderElectionLabels: map[string]string{"app": "web"}}, &own)
	if want := map[string]string{"team": "shop", "app": "web"}; err != nil || !maps.Equal(own.Lease.Labels, want) {
		t.Errorf("got %v and %v, want %v", own.Lease.Labels, err, want)
	}
}

// inPod puts the test in a Pod of that namespace, or outside any.
func inPod(t *testing.T, namespace string) {
	before := pod.NamespaceFile
	t.Cleanup(func() { pod.NamespaceFile = before })
	t.Setenv("POD_NAMESPACE", "")
	pod.NamespaceFile = filepath.Join(t.TempDir(), "namespace")
	if err := os.WriteFile(pod.NamespaceFile, []byte(namespace), 0o600); err != nil {
		t.Fatal(err)
	}
}

// Many operators have a --namespace that says what to watch, and AddFlags shares it.
func TestNamespaceFlagDoesNotMoveTheManagersLease(t *testing.T) {
	inPod(t, "system")
	for _, c := range []struct {
		namespace, leaseNamespace string
		refused                   bool
	}{
		{"watched", "", true},
		{"watched", "system", false},
		{"system", "", false},
		{"", "", false},
	} {
		opts := manager.Options{LeaderElection: true, LeaderElectionID: "web", LeaderElectionNamespace: c.leaseNamespace}
		if err := translate(opts, &stepdown.Options{Namespace: c.namespace}); errors.Is(err, lifecycle.ErrUsage) != c.refused {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestConflictsAreRefused(t *testing.T) {
	inPod(t, "")
	for want, conflict := range map[string]func(*manager.Options, *stepdown.Options){
		"set LeaderElectionNamespace": func(m *manager.Options, _ *stepdown.Options) { m.LeaderElectionNamespace = "" },
		"Lease label app is web":      func(_ *manager.Options, s *stepdown.Options) { s.Lease.Labels = map[string]string{"app": "other"} },
		"turn the election off":       func(_ *manager.Options, s *stepdown.Options) { s.LeaderElect = new(false) },
		"LeaderElectionID is web":     func(_ *manager.Options, s *stepdown.Options) { s.Name = "other" },
		"not a LeaseLock on the manager's cluster": func(m *manager.Options, _ *stepdown.Options) {
			m.LeaderElectionResourceLockInterface = leaseLock("http://127.0.0.2")
		},
		"elects with a Lease": func(m *manager.Options, _ *stepdown.Options) { m.LeaderElectionResourceLock = "configmapsleases" },
	} {
		opts := manager.Options{LeaderElection: true, LeaderElectionID: "web", LeaderElectionNamespace: "shop", LeaderElectionLabels: map[string]string{"app": "web"}}
		var own stepdown.Options
		conflict(&opts, &own)
		if _, err := NewManager(&rest.Config{}, opts, own); !errors.Is(err, lifecycle.ErrUsage) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want bad usage with %q", err, want)
		}
	}
}

func leaseLock(host string) *resourcelock.LeaseLock {
	return &resourcelock.LeaseLock{LeaseMeta: metav1.ObjectMeta{Namespace: "locks", Name: "own"}, Client: coordinationv1.NewForConfigOrDie(&rest.Config{Host: host})}
}

func TestALeaseLockOnTheElectionsClusterNamesTheLease(t *testing.T) {
	election := &rest.Config{Host: "http://127.0.0.2"}
	got := stepdown.Options{Config: &rest.Config{Host: "http://127.0.0.1"}}
	err := translate(manager.Options{LeaderElection: true, LeaderElectionConfig: election, LeaderElectionResourceLockInterface: leaseLock(election.Host)}, &got)
	if err != nil || got.Name != "own" || got.Lease.Namespace != "locks" || got.LeaseConfig != election {
		t.Errorf("got %+v (%v)", got, err)
	}
}

func TestANegativeShutdownTimeoutWaitsForEver(t *testing.T) {
	inWorld(t, manager.Options{GracefulShutdownTimeout: new(time.Duration(-1)), LeaderElectionReleaseOnCancel: true}, func(_ *testing.T, w *world) {
		w.addController("web", func(context.Context) { time.Sleep(time.Hour) })
		close(w.win)
		w.start()
		w.expect("web warm")
		w.finish()
		w.expect("release")
	})
}

func TestTheManagersDefaultsHold(t *testing.T) {
	defer func(before string) { ctrlmetrics.DefaultBindAddress = before }(ctrlmetrics.DefaultBindAddress)
	ctrlmetrics.DefaultBindAddress = addressOff
	var got stepdown.Options
	if err := translate(manager.Options{}, &got); err != nil || got.Metrics.MetricsAddress != addressOff || got.Lifecycle.ShutdownTimeout != 30*time.Second {
		t.Errorf("got the address %q and the shutdown timeout %v (%v)", got.Metrics.MetricsAddress, got.Lifecycle.ShutdownTimeout, err)
	}
}

func TestALocksIdentityIsUsedOrRefused(t *testing.T) {
	for _, c := range []struct{ ofLock, own, want string }{
		{"web-0_1234", "", "web-0_1234"},
		{"web-0", "web-0", "web-0"},
		{"web-0", "", ""},
	} {
		lock := leaseLock("http://127.0.0.1")
		lock.LockConfig.Identity = c.ofLock
		got := stepdown.Options{Config: &rest.Config{Host: "http://127.0.0.1"}, Lease: lease.Options{Identity: c.own}}
		err := translate(manager.Options{LeaderElection: true, LeaderElectionResourceLockInterface: lock}, &got)
		if refused := errors.Is(err, lifecycle.ErrUsage) && strings.Contains(err.Error(), "Lease.Identity"); refused != (c.want == "") || !refused && got.Lease.Identity != c.want {
			t.Errorf("%+v: got %q (%v)", c, got.Lease.Identity, err)
		}
	}
}

// This is the test that fails when controller-runtime adds an option. Make the adapter
// honour it or refuse it, and then list it here.
func TestEveryOptionIsKnown(t *testing.T) {
	for options, known := range map[reflect.Type]string{
		reflect.TypeFor[manager.Options](): `Scheme MapperProvider Cache NewCache Client NewClient Logger Controller
			LeaderElection LeaderElectionResourceLock LeaderElectionNamespace LeaderElectionID LeaderElectionConfig
			LeaderElectionReleaseOnCancel LeaderElectionLabels LeaderElectionResourceLockInterface LeaseDuration RenewDeadline RetryPeriod
			Metrics HealthProbeBindAddress ReadinessEndpointName LivenessEndpointName PprofBindAddress WebhookServer
			BaseContext EventBroadcaster GracefulShutdownTimeout`,
		reflect.TypeFor[ctrlmetrics.Options](): `SecureServing BindAddress ExtraHandlers FilterProvider CertDir CertName KeyName
			TLSOpts HandlerOpts ListenConfig`,
		reflect.TypeFor[config.Controller](): `SkipNameValidation GroupKindConcurrency MaxConcurrentReconciles CacheSyncTimeout
			RecoverPanic NeedLeaderElection EnableWarmup UsePriorityQueue Logger ReconciliationTimeout`,
	} {
		for field := range options.Fields() {
			if field.IsExported() && !slices.Contains(strings.Fields(known), field.Name) {
				t.Errorf("%s has the new option %s", options, field.Name)
			}
		}
	}
}
