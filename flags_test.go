package stepdown

import (
	"flag"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/metricsserver"
)

func TestEveryFlagSetsItsOption(t *testing.T) {
	var got Options
	fs := flag.NewFlagSet("", flag.ContinueOnError)
	got.AddFlags(fs)
	err := fs.Parse(strings.Fields(`--kubeconfig=k --namespace=n --logging-format=json -v=2
		--shutdown-timeout=1s --shutdown-linger=2s --work-warn-after=20s --work-timeout=21s --signal-debounce=3s --restart-on-change=a --restart-on-change=b
		--leader-elect=false --leader-elect-resource-name=web --leader-elect-resource-namespace=locks
		--leader-elect-profile=openshift --leader-elect-lease-duration=4s --leader-elect-renew-deadline=5s
		--leader-elect-retry-period=6s --leader-elect-acquire-timeout=7s --leader-elect-state-dir=d --leader-elect-rejoin
		--leader-elect-watch-holder-pod --leader-elect-container-name=main --leader-elect-legacy-configmap=old --leader-elect-legacy-style=for-life
		--metrics-bind-address=m --health-probe-bind-address=p --metrics-secure --metrics-cert-path=c
		--metrics-client-ca=ca --metrics-review-client-certs --metrics-pprof --metrics-final-scrape=8s`))
	want := Options{
		Name: "web", Kubeconfig: "k", Namespace: "n", LogFormat: "json", Verbosity: 2, LeaderElect: new(false), RestartOnChange: []string{"a", "b"},
		Lifecycle: lifecycle.Options{ShutdownTimeout: time.Second, Linger: 2 * time.Second, WorkWarnAfter: 20 * time.Second, WorkTimeout: 21 * time.Second, SignalDebounce: 3 * time.Second, Rejoin: true},
		Lease: lease.Options{
			Namespace: "locks", Profile: lease.OpenShift, StateDir: "d", LegacyConfigMap: "old", LegacyStyle: lease.ForLife,
			WatchHolderPod: true, ContainerName: "main",
			LeaseDuration: 4 * time.Second, RenewDeadline: 5 * time.Second, RetryPeriod: 6 * time.Second, AcquireTimeout: 7 * time.Second,
		},
		Metrics: metricsserver.Options{
			MetricsAddress: "m", ProbeAddress: "p", Secure: true, ClientCAFile: "ca", ReviewClientCerts: true, Pprof: true, FinalScrape: 8 * time.Second,
			CertFile: filepath.Join("c", "tls.crt"), KeyFile: filepath.Join("c", "tls.key"),
		},
	}
	if got.commandLine = nil; err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v (%v)\nwant %+v", got, err, want)
	}
	unset := -fs.NFlag()
	if fs.VisitAll(func(*flag.Flag) { unset++ }); unset != 0 {
		t.Errorf("%d flags are not tested", unset)
	}
}

func TestProgramsOwnFlagsAreShared(t *testing.T) {
	fs := flag.NewFlagSet("", flag.ContinueOnError)
	elect, metrics := fs.Bool("leader-elect", false, "Theirs."), fs.String("metrics-bind-address", "0", "Theirs.")
	var opts Options
	opts.AddFlags(fs)
	if *opts.LeaderElect || opts.Metrics.MetricsAddress != "0" {
		t.Errorf("the program's defaults were not taken: %+v", opts)
	}

	err := fs.Parse([]string{"--leader-elect", "--metrics-bind-address=:8443"})
	if err != nil || !*elect || !*opts.LeaderElect || *metrics != ":8443" || opts.Metrics.MetricsAddress != ":8443" {
		t.Errorf("got %v, %q and %+v (%v)", *elect, *metrics, opts, err)
	}

	var usage strings.Builder
	fs.SetOutput(&usage)
	if fs.PrintDefaults(); strings.Contains(usage.String(), "panic") || !strings.Contains(usage.String(), "Theirs.") {
		t.Errorf("the usage is:\n%s", &usage)
	}
}
