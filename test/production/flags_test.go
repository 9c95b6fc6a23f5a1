package production

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

// The default addresses are not loopback, so they are read and not tried.
func TestHelpGivesTheDefaults(t *testing.T) {
	a := parallel(t).Start("a", "--help")
	a.Exits(0)
	for flag, value := range map[string]string{
		"leader-elect":               "true",
		"leader-elect-resource-name": `"demo-operator"`,
		"leader-elect-profile":       `"auto"`,
		"metrics-bind-address":       `":8080"`,
		"health-probe-bind-address":  `":8081"`,
		"shutdown-timeout":           "2m0s",
		"logging-format":             `"text"`,
	} {
		if !regexp.MustCompile(`(?m)^  -` + flag + `( \w+)?\n.*\(default ` + value + `\)$`).MatchString(a.Output()) {
			t.Errorf("the default of --%s is not given as %s", flag, value)
		}
	}
}

func TestOneVersionEverywhere(t *testing.T) {
	s := parallel(t, lasting...)
	asked := s.Start("asked", "--version")
	asked.Exits(0)
	s.Never("it made a request", asked.Sent)
	_, version, _ := strings.Cut(strings.TrimSpace(asked.Output()), "demo-operator ")
	if version == "" {
		t.Fatalf("it printed %q", asked.Output())
	}

	a := s.Leader("a")
	contains(t, page(t, a, "/metrics"), `,version="`+version+`"} 1`)
	s.Settle()
	a.Logs("Starting", "version", version)
	a.Logs("Exiting", "version", version)
}

func TestWithoutAnElection(t *testing.T) {
	s := parallel(t, "--leader-elect=false")
	a := addOutsider(t, s, "a").Start()
	s.Await(ever, proxy.Object(s.Target, harness.Source), proxy.Write, proxy.Succeeded)
	s.Await(ever, healthy, proxy.Succeeded)
	probe(t, a, "/readyz", 200)
	probe(t, a, "/healthz", 200)
	contains(t, page(t, a, "/metrics"), `stepdown_phase{phase="leading"} 1`)
	end(a, syscall.SIGTERM)
	s.Never("it campaigned", proxy.Lease)
}

func TestNamespaceFlags(t *testing.T) {
	s := parallel(t, lasting...)
	grant(t, s.Namespace, allow("*", "coordination.k8s.io", "leases"))
	a := addOutsider(t, s, "a", "--namespace="+s.Namespace, "--leader-elect-resource-namespace="+s.Target)
	a.Spec.Namespace = metav1.NamespaceDefault
	a.Start()
	s.Await(ever, proxy.Object(s.Target, harness.Source), proxy.Write, proxy.Succeeded)
	s.Await(ever, proxy.Object(s.Namespace, statusName), proxy.Write, proxy.Succeeded)
	s.Await(ever, proxy.Claim, proxy.Succeeded)
	s.Never("it used another Lease", proxy.Lease, func(r proxy.Request) bool { return r.Namespace != s.Target })
}

func TestWhereTheKubeconfigComesFrom(t *testing.T) {
	s := parallel(t, lasting...)
	write := func(r *harness.Actor, path string) string {
		must(t, os.MkdirAll(filepath.Dir(path), 0o700), controlplane.WriteKubeconfig(path, r.Proxy.Config(), s.Namespace))
		return path
	}
	home, passedOver := t.TempDir(), s.Add("passed-over")
	byFlag, byVariable, byHome := s.Add("flag"), s.Add("variable"), s.Add("home")
	write(byHome, filepath.Join(home, ".kube", "config"))
	byFlag.Spec.Args = append(byFlag.Spec.Args, "--kubeconfig="+write(byFlag, filepath.Join(home, "named")))
	byFlag.Spec.Config, byHome.Spec.Config = passedOver.Proxy.Config(), nil

	for _, r := range []*harness.Actor{byFlag, byVariable, byHome} {
		r.Spec.Env = []string{"HOME=" + home}
		r.Start().Works()
		end(r, syscall.SIGTERM)
	}
	s.Never("KUBECONFIG won over the flag", passedOver.Sent)
}

func TestZeroTurnsAnAddressOff(t *testing.T) {
	s := parallel(t, lasting...)
	for left, flag := range map[replica.Server]string{replica.Probes: "--metrics-bind-address=0", replica.Metrics: "--health-probe-bind-address=0"} {
		r := s.Leader(string(left), flag)
		end(r, syscall.SIGTERM)
		r.Logs("Listening", "server", string(left))
		if slices.ContainsFunc(r.Lines(), func(l replica.Line) bool { return l.Is("Listening") && l.Fields["server"] != string(left) }) {
			t.Errorf("it listened despite %s", flag)
		}
	}
}

func TestALeaseNameThatLeavesNoRoomForTheStatusIsBadUsage(t *testing.T) {
	s := parallel(t)
	a := s.Start("a", "--leader-elect-resource-name="+strings.Repeat("a", 250))
	a.Exits(2)
	a.Says("cannot name the status ConfigMap", "change --leader-elect-resource-name")
	s.Never("it made a request", a.Sent)
}
