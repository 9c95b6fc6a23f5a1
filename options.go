package stepdown

import (
	"cmp"
	"fmt"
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

	// Config is the way to the cluster. If it is nil, it is loaded from
	// Kubeconfig, else $KUBECONFIG, else the Pod's service account, else
	// ~/.kube/config. A QPS of zero means no limit: client-go's default of 5
	// would queue the final write of a step-down.
	Config     *rest.Config
	Kubeconfig string

	// Namespace is the operator's own. Empty means the Pod's, else that of the
	// kubeconfig's context.
	Namespace string

	// LeaderElect, if false, runs the write loops at once, with no Lease and no
	// guard. Nil means true.
	LeaderElect *bool

	// Lease, Lifecycle and Metrics are passed on to their packages, with each
	// Namespace, Version and Elector that is empty filled in. Lease.Name must be
	// left empty. Secure metrics that have neither a Filter nor a client CA get
	// token and access review.
	Lease     lease.Options
	Lifecycle lifecycle.Options
	Metrics   metricsserver.Options

	// RestartOnChange names files. When the content of one changes, the operator
	// steps down and exits with 0, for the kubelet to start it again.
	RestartOnChange []string

	// LogFormat is "text" (or empty) or "json", and Verbosity is klog's. They
	// apply to the whole process, client-go included.
	LogFormat string
	Verbosity int

	// Logger, if set, gets the whole process's klog lines instead. For a
	// slog.Handler, use logr.FromSlogHandler.
	Logger klog.Logger

	logsSetUp bool
}

// Complete sets up logging, and fills in Config and Namespace. It makes no
// request. [New] calls it, so call it yourself only to have those sooner.
func (o *Options) Complete() error {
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
	if o.logsSetUp = true; o.Version != "" {
		klog.Background().Info("Starting", "version", o.Version)
	}
	return nil
}
