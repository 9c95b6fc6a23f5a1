// Package fromadapter holds the options of a controller-runtime manager that stepdown
// honours, but does not offer under a name of its own. Package ctrlruntime sets them
// through package hidden.
package fromadapter

import (
	"net"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/client-go/rest"
)

// Election is hidden in stepdown.Options.
type Election struct {
	// Config, if set, is used for the Lease in place of the operator's own.
	Config *rest.Config
}

// Server is hidden in metricsserver.Options.
type Server struct {
	// ReadyPath and LivePath are further paths for the two probes, such as "/ready".
	// They take precedence over /readyz, /livez and /healthz.
	ReadyPath, LivePath string

	// ListenConfig opens the listeners, and can set socket options on them.
	ListenConfig net.ListenConfig

	// HandlerOpts, if set, can change the options of the handler for /metrics.
	HandlerOpts func(*promhttp.HandlerOpts)
}
