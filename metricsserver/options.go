package metricsserver

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"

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
	// MetricsAddress and ProbeAddress are each host:port, or "0" for off. Empty
	// means ":8080" and ":8081". If they are equal, and the port is not 0, one
	// listener serves both: the probes then share its TLS, but not its guards.
	MetricsAddress, ProbeAddress string

	// Elector, if not nil, adds its metrics, its health and its view of the Lease.
	Elector *lease.Elector

	// Version is a label of stepdown_build_info.
	Version string

	// Gatherer is served too. Where it has a series that the Server has, as
	// controller-runtime's registry does, the Server's is kept.
	Gatherer prometheus.Gatherer

	// Secure serves the metrics address over TLS.
	Secure bool

	// CertFile and KeyFile hold a PEM pair, which is reloaded when it changes.
	// Without them, Secure makes a self-signed certificate in memory.
	CertFile, KeyFile string

	// ClientCAFile holds PEM certificates, and is reloaded too. If it is set, a
	// request without a client certificate from one of them is answered 401.
	ClientCAFile string

	// TLS may change the settings, which start as TLS 1.2 or later and HTTP/1.1.
	// A certificate that it supplies is used instead of the Server's.
	TLS func(*tls.Config)

	// Filter wraps everything on the metrics address: see [NewReviewFilter].
	// With ClientCAFile as well, a request has to satisfy both.
	Filter func(http.Handler) http.Handler

	// Pprof serves profiles under /debug/pprof/.
	Pprof bool

	// FinalScrape is how long to wait for one more scrape once all else has
	// stopped, so that the last values are collected. It delays the exit, within
	// the shutdown timeout, but never the release.
	FinalScrape time.Duration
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
	if (o.CertFile == "") != (o.KeyFile == "") {
		reject("the metrics server has only one of a certificate file and a key file: give both, or neither for a self-signed pair")
	}
	if !o.Secure && (o.CertFile != "" || o.ClientCAFile != "") {
		reject("the metrics server has a certificate or a client CA but would serve plain HTTP: turn secure metrics on, or leave them out")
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
