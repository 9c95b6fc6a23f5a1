// Package peer gives the benchmark's two peers their reconciler, and the flags,
// log and endpoints of the demo operator, so that one harness can drive them all.
package peer

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
)

// Timings are those of an election.
type Timings struct{ LeaseDuration, RenewDeadline, RetryPeriod time.Duration }

// Profiles are the values of --leader-elect-profile.
var Profiles = map[string]Timings{
	"kubernetes":  {15 * time.Second, 10 * time.Second, 2 * time.Second},
	"openshift":   {137 * time.Second, 107 * time.Second, 26 * time.Second},
	"single-node": {270 * time.Second, 240 * time.Second, 60 * time.Second},
}

// Options are what the command line asks for.
type Options struct {
	Timings
	// Config has no client-side rate limit.
	Config           *rest.Config
	Namespace, Lease string
	ShutdownTimeout  time.Duration
	DrainDelay       time.Duration

	MetricsAddress, ProbeAddress string
}

// Flags is the command line, to which a program may add before it calls Main. It
// is not the global set, which has controller-runtime's own --kubeconfig.
var Flags = flag.NewFlagSet(os.Args[0], flag.ExitOnError)

// Main parses the command line, calls run, and exits.
func Main(run func(Options) error) {
	code := 2
	opts, err := parse(os.Args[1:])
	if err == nil {
		code, err = 1, run(opts)
	}
	if err != nil {
		klog.Background().Error(err, "Exiting", "code", code)
		klog.FlushAndExit(time.Second, code)
	}
	klog.Background().Info("Exiting", "code", 0)
	klog.Flush()
}

func parse(args []string) (o Options, err error) {
	fs := Flags
	kubeconfig := fs.String("kubeconfig", os.Getenv("KUBECONFIG"), "The kubeconfig `file`.")
	format := fs.String("logging-format", "json", "The log's `format`: text or json.")
	profile := fs.String("leader-elect-profile", "kubernetes", "The `profile` of timings: kubernetes, openshift or single-node.")
	fs.StringVar(&o.Namespace, "namespace", "", "The namespace of the sources and the Lease. By default the kubeconfig context's.")
	fs.StringVar(&o.Lease, "leader-elect-resource-name", "demo-operator", "The `name` of the Lease.")
	fs.DurationVar(&o.LeaseDuration, "leader-elect-lease-duration", 0, "By default the profile's.")
	fs.DurationVar(&o.RenewDeadline, "leader-elect-renew-deadline", 0, "By default the profile's.")
	fs.DurationVar(&o.RetryPeriod, "leader-elect-retry-period", 0, "By default the profile's.")
	fs.String("leader-elect-state-dir", "", "Ignored: client-go's elector cannot use one.")
	fs.DurationVar(&o.ShutdownTimeout, "shutdown-timeout", 2*time.Minute, "How long to wait for the loops.")
	fs.DurationVar(&o.DrainDelay, "drain-delay", 0, "Go on mirroring for this long after being asked to stop.")
	fs.StringVar(&o.MetricsAddress, "metrics-bind-address", off, "The `address` of /metrics, or 0 for none.")
	fs.StringVar(&o.ProbeAddress, "health-probe-bind-address", off, "The `address` of the probes, or 0 for none.")
	if err := fs.Parse(args); err != nil {
		return o, err
	}

	if *format == "json" {
		klog.SetSlogLogger(slog.New(slog.NewJSONHandler(os.Stderr, nil)))
	}
	defaults, ok := Profiles[*profile]
	if !ok {
		return o, fmt.Errorf("the profile %q is unknown: use kubernetes, openshift or single-node", *profile)
	}
	o.LeaseDuration = cmp.Or(o.LeaseDuration, defaults.LeaseDuration)
	o.RenewDeadline = cmp.Or(o.RenewDeadline, defaults.RenewDeadline)
	o.RetryPeriod = cmp.Or(o.RetryPeriod, defaults.RetryPeriod)

	// There is no fallback to the home file: a peer is for test clusters only.
	file, err := clientcmd.LoadFromFile(*kubeconfig)
	if err != nil {
		return o, fmt.Errorf("loading the kubeconfig: %w: name one with --kubeconfig or KUBECONFIG", err)
	}
	current := clientcmd.NewDefaultClientConfig(*file, &clientcmd.ConfigOverrides{})
	if o.Config, err = current.ClientConfig(); err != nil {
		return o, err
	}
	o.Config.QPS = -1
	if o.Namespace == "" {
		o.Namespace, _, err = current.Namespace()
	}
	return o, err
}

// Late returns a context that ends the drain delay after ctx.
func (o Options) Late(ctx context.Context) context.Context {
	if o.DrainDelay <= 0 {
		return ctx
	}
	late, cancel := context.WithCancel(context.WithoutCancel(ctx))
	context.AfterFunc(ctx, func() { time.AfterFunc(o.DrainDelay, cancel) })
	return late
}
