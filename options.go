package stepdown

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/logging"
	"github.com/stepdown/stepdown/internal/pod"
	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/metricsserver"
)

// Options configure an [Operator]. Only Name is required.
type Options struct {
	// Name is the name of the Lease.
	Name string

	// Version appears in the first and last log lines, and in stepdown_build_info.
	Version string

	// Config says how to reach the API server. If it is nil, it is loaded from the
	// first of these that is set: Kubeconfig, $KUBECONFIG, the Pod's service
	// account, and ~/.kube/config.
	//
	// A QPS of zero means no rate limit, because client-go's default of 5 would
	// delay the last writes of a shutdown.
	Config     *rest.Config
	Kubeconfig string

	// LeaseConfig, if set, is used for the Lease in place of Config. It can have other
	// credentials, or be for another cluster.
	LeaseConfig *rest.Config

	// Namespace is the namespace in which the operator runs. If it is empty, it is
	// the Pod's namespace, or outside a Pod that of the kubeconfig's context.
	Namespace string

	// LeaderElect turns leader election on or off. Nil means on. If it is off, the
	// write loops run without a Lease, and writes are not guarded.
	//
	// To use an Elector of your own, such as one for a Lease in another cluster, set
	// this to false and set Lifecycle.Elector. Operator.Config is guarded either way.
	LeaderElect *bool

	// Lease, Lifecycle and Metrics are passed to their packages. New fills in their
	// Namespace, Version and Elector fields where those are empty. Lease.Name must
	// be left empty. If metrics are secure and have neither a Filter nor a client
	// CA, requests are checked by [metricsserver.NewReviewFilter].
	Lease     lease.Options
	Lifecycle lifecycle.Options
	Metrics   metricsserver.Options

	// RestartOnChange lists files to watch. When the content of one changes, the
	// operator shuts down gracefully and exits with code 0, so that the kubelet
	// restarts it.
	RestartOnChange []string

	// LogFormat is "text" (the default) or "json", and Verbosity is klog's
	// verbosity. Both apply to the whole process, including client-go.
	LogFormat string
	Verbosity int

	// Logger, if set, receives everything that the process logs through klog, and
	// LogFormat is ignored. To use a slog.Handler, wrap it with
	// logr.FromSlogHandler.
	Logger klog.Logger

	// NoClientMetrics stops New from installing client-go's work queue and REST client
	// metrics. client-go accepts only the first provider of each, so set this if the
	// program installs its own after calling New.
	NoClientMetrics bool

	commandLine *commandLine // set from AddFlags until Complete
	unusedFlags []string
	logsSetUp   bool
}

// Complete sets up logging, and fills in Config and Namespace. It sends no
// request. [New] calls it, so you only need to call it if you want those fields
// earlier.
func (o *Options) Complete() error {
	if o.commandLine != nil {
		if err := o.commandLine.apply(o, os.Args[1:]); err != nil {
			_ = o.setUpLogs() // so that the caller logs err in the requested format
			return err
		}
		if o.Lifecycle.Elector != nil {
			o.unusedFlags = o.commandLine.electorFlags(o)
		}
		o.commandLine = nil
	}
	if err := o.setUpLogs(); err != nil {
		return err
	}

	var contextNamespace string
	if o.Config == nil {
		var err error
		if o.Config, contextNamespace, err = loadConfig(o.Kubeconfig); err != nil {
			return err
		}
	}
	o.Config = rest.CopyConfig(o.Config)
	o.Config.QPS = cmp.Or(o.Config.QPS, -1)

	o.Namespace = cmp.Or(o.Namespace, pod.Namespace(), contextNamespace)
	if complaints := validation.IsDNS1123Label(o.Namespace); o.Namespace != "" && len(complaints) > 0 {
		return fmt.Errorf("%w: the namespace %q is invalid: %s", lifecycle.ErrUsage, o.Namespace, strings.Join(complaints, "; "))
	}
	return nil
}

func (o *Options) setUpLogs() error {
	if o.logsSetUp {
		return nil
	}
	if err := logging.Setup(o.LogFormat, o.Verbosity, o.Logger); err != nil {
		return err
	}
	o.logsSetUp = true
	return nil
}

// logIgnored warns of settings that have no effect. It is left until Run, whose context may
// have another logger than klog's.
func (o *Options) logIgnored(logger klog.Logger) {
	if len(o.unusedFlags) > 0 {
		logger.Info("Warning: the program supplies its own elector, so these flags have no effect unless it passes them on", "flags", o.unusedFlags)
	}
	if o.LogFormat == "json" && o.Logger.GetSink() != nil {
		logger.Info("Warning: --logging-format has no effect, because the program supplies its own logger")
	}
}
