package stepdown

import (
	"cmp"
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/utils/ptr"

	"github.com/stepdown/stepdown/lease"
)

// AddFlags adds flags to fs that set the fields of o. The current values in o
// become the flags' defaults.
//
// If fs already has one of the flags, such as controller-runtime's --kubeconfig
// or klog's -v, that flag keeps its meaning and its default, and also sets o.
//
// [New] returns a usage error for a flag that follows an argument, and for a boolean
// flag written as "--leader-elect false".
//
// With pflag, use [Options.AddPFlags]. If fs is instead added to a pflag set that has
// a flag of the same name, New still applies that flag, but cannot see its shorthand
// or its default.
func (o *Options) AddFlags(fs *flag.FlagSet) {
	ownsKubeconfig := fs.Lookup("kubeconfig") == nil
	o.newFlagSet().VisitAll(func(f *flag.Flag) {
		existing := fs.Lookup(f.Name)
		if existing == nil {
			fs.Var(f.Value, f.Name, f.Usage)
			return
		}
		adoptDefault(f, existing.Value)
		existing.Value = sharedFlag{existing.Value, f.Value}
	})
	o.commandLine = &commandLine{goFlags: fs, leaderElect: o.LeaderElect, defaults: o.flagValues(), ownsKubeconfig: ownsKubeconfig}
}

// ParseFlags adds o's flags to [flag.CommandLine], and parses the command line. It
// is for a program that takes only flags: [New] returns a usage error if there is
// any other argument. Define the program's own flags first.
func (o *Options) ParseFlags() {
	o.AddFlags(flag.CommandLine)
	o.commandLine.noArguments = true
	flag.Parse()
}

// newFlagSet returns our flags, bound to o.
func (o *Options) newFlagSet() *flag.FlagSet {
	fs := flag.NewFlagSet("", flag.ContinueOnError)
	o.addProcessFlags(fs)
	o.addElectionFlags(fs)
	o.addServerFlags(fs)
	return fs
}

// adoptDefault gives our flag the default of the program's flag of the same name.
func adoptDefault(ours *flag.Flag, existing fmt.Stringer) {
	// pflag prints an empty list as "[]".
	if value := existing.String(); value != "" && value != "[]" {
		_ = ours.Value.Set(value) // if it does not parse as our type, ours keeps its own default
	}
}

func (o *Options) addProcessFlags(fs *flag.FlagSet) {
	l := &o.Lifecycle
	fs.StringVar(&o.Kubeconfig, "kubeconfig", o.Kubeconfig, "The kubeconfig `file`. By default $KUBECONFIG, then the Pod's service account, then ~/.kube/config.")
	fs.StringVar(&o.Namespace, "namespace", o.Namespace, "The operator's namespace. By default the Pod's, else the kubeconfig context's.")
	fs.DurationVar(&l.ShutdownTimeout, "shutdown-timeout", cmp.Or(l.ShutdownTimeout, 2*time.Minute), "How long the whole shutdown may take.")
	fs.DurationVar(&l.Linger, "shutdown-linger", l.Linger, "How long to go on serving, and a leader on working, after going unready.")
	fs.DurationVar(&l.WorkWarnAfter, "work-warn-after", cmp.Or(l.WorkWarnAfter, time.Minute), "How long one work item may run before it is logged as stuck.")
	fs.DurationVar(&l.WorkTimeout, "work-timeout", l.WorkTimeout, "How long one work item may run before the process steps down and fails. By default there is no limit.")
	fs.DurationVar(&l.SignalDebounce, "signal-debounce", l.SignalDebounce, "How long a repeated TERM or INT counts as the first, instead of exiting at once.")
	fs.Func("restart-on-change", "Step down and exit with 0 when this `file` changes. May be repeated.", func(path string) error {
		if !slices.Contains(o.RestartOnChange, path) {
			o.RestartOnChange = append(o.RestartOnChange, path)
		}
		return nil
	})
	fs.StringVar(&o.LogFormat, "logging-format", cmp.Or(o.LogFormat, "text"), "The log's `format`: text or json.")
	fs.IntVar(&o.Verbosity, "v", o.Verbosity, "The log's verbosity.")
}

func (o *Options) addElectionFlags(fs *flag.FlagSet) {
	c := &o.Lease
	o.LeaderElect = new(ptr.Deref(o.LeaderElect, true))
	fs.BoolVar(o.LeaderElect, "leader-elect", *o.LeaderElect, "Run the write loops only while holding the Lease.")
	fs.StringVar(&o.Name, "leader-elect-resource-name", o.Name, "The `name` of the Lease.")
	fs.StringVar(&c.Namespace, "leader-elect-resource-namespace", c.Namespace, "The `namespace` of the Lease. By default --namespace.")
	fs.StringVar((*string)(&c.Profile), "leader-elect-profile", string(cmp.Or(c.Profile, lease.Auto)), "The `profile` of timings: auto, kubernetes, openshift or single-node.")
	fs.DurationVar(&c.LeaseDuration, "leader-elect-lease-duration", c.LeaseDuration, "How long a standby waits after the last renewal that it saw. By default the profile's.")
	fs.DurationVar(&c.RenewDeadline, "leader-elect-renew-deadline", c.RenewDeadline, "How long a leader may write after its last renewal. By default the profile's.")
	fs.DurationVar(&c.RetryPeriod, "leader-elect-retry-period", c.RetryPeriod, "The time between renewals. By default the profile's.")
	fs.DurationVar(&c.AcquireTimeout, "leader-elect-acquire-timeout", c.AcquireTimeout, "Fail if not elected in this time, and report what holds the lock. By default there is no limit.")
	fs.StringVar(&c.StateDir, "leader-elect-state-dir", c.StateDir, "A `directory` on an emptyDir, with which a restarted container frees its predecessor's Lease.")
	fs.BoolVar(&c.WatchHolderPod, "leader-elect-watch-holder-pod", c.WatchHolderPod, "Take over as soon as the kubelet reports that the holder's container has exited. It needs $POD_NAME, $POD_UID, and get and watch on Pods.")
	fs.StringVar(&c.ContainerName, "leader-elect-container-name", c.ContainerName, "The `name` of this container, for --leader-elect-watch-holder-pod in a Pod that has several.")
	fs.BoolVar(&o.Lifecycle.Rejoin, "leader-elect-rejoin", o.Lifecycle.Rejoin, "After losing the Lease, campaign again instead of exiting.")
	fs.StringVar(&c.LegacyConfigMap, "leader-elect-legacy-configmap", c.LegacyConfigMap, "The `name` of an older release's ConfigMap lock, to hold as well.")
	fs.StringVar((*string)(&c.LegacyStyle), "leader-elect-legacy-style", string(c.LegacyStyle), "The `style` of that lock: annotation or for-life.")
}

func (o *Options) addServerFlags(fs *flag.FlagSet) {
	m := &o.Metrics
	fs.StringVar(&m.MetricsAddress, "metrics-bind-address", cmp.Or(m.MetricsAddress, ":8080"), "The `address` of /metrics and /debug, or 0 for none.")
	fs.StringVar(&m.ProbeAddress, "health-probe-bind-address", cmp.Or(m.ProbeAddress, ":8081"), "The `address` of /healthz, /livez and /readyz, or 0 for none.")
	fs.BoolVar(&m.Secure, "metrics-secure", m.Secure, "Serve metrics over HTTPS, and authorize each request with a TokenReview and a SubjectAccessReview.")
	fs.Func("metrics-cert-path", "A `directory` with tls.crt and tls.key for secure metrics. By default a self-signed pair is made.", func(dir string) error {
		if m.CertFile, m.KeyFile = "", ""; dir != "" {
			m.CertFile, m.KeyFile = filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key")
		}
		return nil
	})
	fs.StringVar(&m.ClientCAFile, "metrics-client-ca", m.ClientCAFile, "A `file` of CA certificates. Secure metrics then admit every client certificate that they have signed, unless --metrics-review-client-certs is set.")
	fs.BoolVar(&m.ReviewClientCerts, "metrics-review-client-certs", m.ReviewClientCerts, "Secure metrics accept a client certificate or a token, and authorize both with a SubjectAccessReview.")
	fs.BoolVar(&m.Pprof, "metrics-pprof", m.Pprof, "Serve profiles under /debug/pprof/.")
	fs.DurationVar(&m.FinalScrape, "metrics-final-scrape", m.FinalScrape, "How long to wait for one more scrape before exiting. It does not delay the handover.")
}

// A sharedFlag sets both a value that the FlagSet already had and one of ours.
type sharedFlag struct{ existing, added flag.Value }

func (f sharedFlag) Set(text string) error {
	return cmp.Or(f.existing.Set(text), f.added.Set(text))
}

func (f sharedFlag) IsBoolFlag() bool { return isBoolFlag(f.existing) }

// String handles the zero value, because package flag calls it on one to print
// defaults.
func (f sharedFlag) String() string {
	if f.existing == nil {
		return ""
	}
	return f.existing.String()
}
