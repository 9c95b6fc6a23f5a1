package metricsserver

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	defaultMetricsAddress = ":8080"
	defaultProbeAddress   = ":8081"
	addressOff            = "0"
)

// Options configure a [Server]. The zero value serves plain HTTP on the ports
// 8080 and 8081.
type Options struct {
	// MetricsAddress and ProbeAddress are each host:port, or "0" to turn that
	// server off. The defaults are ":8080" and ":8081". If they are equal and the
	// port is not 0, one listener serves both. The probes then use its TLS
	// settings, but still need no authentication.
	MetricsAddress, ProbeAddress string

	// Elector, if set, adds the election's metrics, a liveness check, and the state
	// of the Lease on /debug/lifecycle.
	Elector *lease.Elector

	// Version is a label of stepdown_build_info.
	Version string

	// Gatherer adds more metrics, such as controller-runtime's registry. If it has
	// a series that the Server also has, the Server's is served.
	Gatherer prometheus.Gatherer

	// Secure serves the metrics address over TLS.
	Secure bool

	// CertFile and KeyFile name a PEM certificate and key, which are reloaded when
	// they change. If they are empty and Secure is set, the Server generates a
	// self-signed certificate in memory.
	CertFile, KeyFile string

	// ClientCAFile names a file of PEM CA certificates, which is reloaded when it
	// changes. If it is set, a request gets a 401 unless it has a client
	// certificate signed by one of them.
	// Unless ReviewClientCerts is set, every such certificate is admitted.
	ClientCAFile string

	// ReviewClientCerts accepts either a client certificate or a bearer token, and
	// has the filter from [NewReviewFilter] authorize both. A certificate's common
	// name is the user, and its organizations are the groups. It must be signed by
	// a CA in ClientCAFile or, if that is empty, by the cluster's own client CA.
	ReviewClientCerts bool

	// TLS, if set, can change the TLS settings. The defaults are TLS 1.2 or later
	// and HTTP/1.1. If it supplies a certificate, the Server uses that one.
	TLS func(*tls.Config)

	// Filter wraps every handler on the metrics address, usually for
	// authentication: see [NewReviewFilter]. If ClientCAFile is also set, a request
	// must pass both checks.
	Filter func(http.Handler) http.Handler

	// Pprof serves profiles under /debug/pprof/.
	Pprof bool

	// FinalScrape is how long to wait for one more scrape after everything else has
	// stopped, so that Prometheus gets the final values. It delays the exit, up to
	// the shutdown timeout, but never delays the release of the Lease.
	FinalScrape time.Duration

	// ReadyPath and LivePath are further paths for the two probes, such as "/ready".
	// They take precedence over /readyz, /livez and /healthz.
	ReadyPath, LivePath string

	// ListenConfig opens the listeners, and can set socket options on them.
	ListenConfig net.ListenConfig

	// HandlerOpts, if set, can change the options of the handler for /metrics.
	HandlerOpts func(*promhttp.HandlerOpts)
}

func (o Options) withDefaults() Options {
	o.MetricsAddress = cmp.Or(o.MetricsAddress, defaultMetricsAddress)
	o.ProbeAddress = cmp.Or(o.ProbeAddress, defaultProbeAddress)
	return o
}

func (o Options) validate() error {
	var errs []error
	reject := func(problem string) {
		errs = append(errs, fmt.Errorf("%w: %s", lifecycle.ErrUsage, problem))
	}
	checkAddress := func(what, address string) {
		if _, ok := portOf(address); !ok && address != addressOff {
			reject(fmt.Sprintf("the %s address %q is not valid: write host:port or :port, or 0 to turn it off", what, address))
		}
	}
	checkAddress("metrics", o.MetricsAddress)
	checkAddress("probe", o.ProbeAddress)
	for _, probe := range []string{o.ReadyPath, o.LivePath} {
		if probe != "" && (!path.IsAbs(probe) || path.Clean(probe) != probe || probe == "/" || strings.ContainsAny(probe, "{} \t")) {
			reject(fmt.Sprintf("the probe path %q is not valid: write a plain path such as /ready", probe))
		}
	}
	if o.ReadyPath != "" && o.ReadyPath == o.LivePath {
		reject(fmt.Sprintf("both probes have the path %q: give each its own", o.ReadyPath))
	}
	if (o.CertFile == "") != (o.KeyFile == "") {
		reject("the metrics server has only one of a certificate file and a key file: give both, or neither for a self-signed pair")
	}
	if !o.Secure && (o.CertFile != "" || o.ClientCAFile != "") {
		reject("the metrics server has a certificate or a client CA but would serve plain HTTP: turn secure metrics on, or leave them out")
	}
	if o.ReviewClientCerts && (!o.Secure || o.Filter == nil) {
		reject("the metrics server cannot review client certificates without TLS and a review filter: turn secure metrics on")
	}
	if o.FinalScrape < 0 {
		reject(fmt.Sprintf("the wait for a final scrape is %v: make it positive, or zero for none", o.FinalScrape))
	}
	return errors.Join(errs...)
}

func (o Options) sharesListener() bool {
	port, _ := portOf(o.MetricsAddress)
	return o.MetricsAddress == o.ProbeAddress && port != 0
}

func portOf(address string) (port uint64, ok bool) {
	_, text, err := net.SplitHostPort(address)
	if err != nil {
		return 0, false
	}
	port, err = strconv.ParseUint(text, 10, 16)
	return port, err == nil
}
