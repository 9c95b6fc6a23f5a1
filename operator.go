package stepdown

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/internal/bypass"
	"github.com/stepdown/stepdown/internal/clientmetrics"
	"github.com/stepdown/stepdown/internal/events"
	"github.com/stepdown/stepdown/internal/filewatch"
	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/metricsserver"
)

// An Operator is a [lifecycle.Runner] with an elector and a metrics server
// already set up. Register caches and loops on it, and then call Main.
type Operator struct {
	*lifecycle.Runner

	// Config is the configuration to use for all of the operator's clients. Clients
	// made from it can write only while this process is the leader, and informers
	// made from them can catch up after an election.
	//
	// To add a transport wrapper, call Config.Wrap. Assigning to
	// Config.WrapTransport would remove the guard, so it makes Run fail.
	Config *rest.Config

	// UnguardedConfig is like Config, but its clients can write on a standby too.
	// Use it only for writes that are safe from several replicas at once, such as
	// those of a certificate rotator or a webhook.
	UnguardedConfig *rest.Config

	// Namespace is the namespace in which the operator runs.
	Namespace string

	// Elector is nil if leader election is off, or if the program has supplied an
	// elector that is not built on package lease.
	Elector *lease.Elector

	// Metrics is the metrics server. You can add checks, handlers and collectors to
	// it.
	Metrics *metricsserver.Server

	// elector is nil if leader election is off.
	elector     lifecycle.Elector
	wrappers    wrapperCheck
	bypasses    prometheus.Counter
	eventSender func() (*events.Sender, error)
}

// Every request of the process reads client-go's metrics hooks without a lock, and a program
// may have clients at work when it calls New. So the hooks are set here, as
// controller-runtime sets its own. They only pass calls on until there is an Operator.
func init() {
	clientmetrics.Hook()
	bypass.Install()
}

// New validates opts and returns an Operator. It starts no goroutine and sends no
// request. If it fails, pass the error to [lifecycle.Exit], which chooses the
// exit code.
//
// The first call installs process-wide metrics, which client-go reads without a lock.
// Make it before other goroutines create work queues, and before they send requests
// if the program has client-go metrics of its own.
func New(opts Options) (*Operator, error) {
	if err := opts.Complete(); err != nil {
		return nil, err
	}
	if err := opts.Lifecycle.Validate(); err != nil {
		return nil, err
	}
	if opts.Lease.Name != "" {
		return nil, fmt.Errorf("%w: Options.Lease.Name is set, but --leader-elect-resource-name cannot override it: set Options.Name instead", lifecycle.ErrUsage)
	}
	hideProbe(opts.Config) // which Complete has copied
	op := &Operator{Config: opts.Config, UnguardedConfig: informers.Tap(bypass.Exempt(opts.Config)), Namespace: opts.Namespace, bypasses: newBypassCounter()}
	op.eventSender = sync.OnceValues(op.startEventSender)

	if ptr.Deref(opts.LeaderElect, true) {
		elector, err := newElector(opts)
		if err != nil {
			return nil, err
		}
		opts.Lifecycle.Elector = elector
	}
	op.elector, op.Elector = opts.Lifecycle.Elector, lease.Of(opts.Lifecycle.Elector)
	opts.Metrics.Elector = cmp.Or(opts.Metrics.Elector, op.Elector)
	opts.Lifecycle.Version = cmp.Or(opts.Lifecycle.Version, opts.Version)
	op.Runner = lifecycle.New(opts.Lifecycle)
	op.Config = op.wrappers.mark(informers.Tap(op.Guard(op.Config)))

	if err := op.serveMetrics(opts); err != nil {
		return nil, err
	}
	if err := op.restartOnChange(opts.RestartOnChange); err != nil {
		return nil, err
	}
	return op, nil
}

func newElector(opts Options) (*lease.Elector, error) {
	c := opts.Lease
	c.Name, c.Namespace = opts.Name, cmp.Or(c.Namespace, opts.Namespace)
	switch {
	case opts.Lifecycle.Elector != nil:
		return nil, fmt.Errorf("%w: the lifecycle options have an elector already: set LeaderElect to false to use it", lifecycle.ErrUsage)
	case c.Name == "":
		return nil, fmt.Errorf("%w: the Lease has no name: set Options.Name or --leader-elect-resource-name", lifecycle.ErrUsage)
	case c.Namespace == "":
		return nil, fmt.Errorf("%w: the Lease has no namespace, and this is not a Pod: set Options.Namespace or --namespace", lifecycle.ErrUsage)
	}
	return lease.New(cmp.Or(opts.LeaseConfig, opts.Config), c)
}

func (op *Operator) serveMetrics(opts Options) (err error) {
	m := opts.Metrics
	m.Version = cmp.Or(m.Version, opts.Version)
	if m.Secure && m.Filter == nil && (m.ClientCAFile == "" || m.ReviewClientCerts) {
		if m.Filter, err = metricsserver.NewReviewFilter(opts.Config); err != nil {
			return err
		}
	}
	if op.Metrics, err = metricsserver.New(op.Runner, m); err != nil {
		return err
	}
	if err := op.Metrics.Register(op.bypasses); err != nil {
		return err
	}
	if !opts.NoClientMetrics {
		if err := op.Metrics.Register(clientmetrics.Install()); err != nil {
			return err
		}
	}
	bypass.Install() // again, if the program's own metrics have replaced the hooks
	op.Serve(names.Metrics, func(ctx context.Context, report func(error)) error {
		// Servers start first, so this runs after the program has set itself up, and
		// before anything else can write.
		if err := op.wrappers.verify(op.Config); err != nil {
			return err
		}
		opts.logIgnored(klog.FromContext(ctx))
		op.logElection(klog.FromContext(ctx))
		defer op.watchBypasses(ctx)()
		return op.Metrics.Run(ctx, report)
	})
	return nil
}

// restartOnChange stops the operator when one of the files changes. The watcher
// has the server role so that it runs before the caches have synced: the old
// content of the file may be the reason why they cannot.
func (op *Operator) restartOnChange(paths []string) error {
	if len(paths) == 0 {
		return nil
	}
	files, err := filewatch.New(paths...)
	if err != nil {
		return err
	}
	op.Serve(names.RestartOnChange, func(ctx context.Context, report func(error)) error {
		report(nil)
		if path, err := files.Wait(ctx); err == nil {
			op.Stop("the file " + path + " has changed")
		}
		<-ctx.Done()
		return nil
	})
	return nil
}
