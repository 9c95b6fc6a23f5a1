package drill_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/test/harness"
)

// peerFindings has what both peers get wrong in every run. Other drills catch them by chance.
var peerFindings = map[string]string{
	"freeze":      "write-without-lease",
	"slow-write":  "release-with-writes-in-flight",
	"second-term": "release-with-writes-in-flight",
	"lag":         "write-from-stale-cache",
}

func TestItFailsThePeersAndPassesStepdown(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		program harness.Program
		drills  string
	}{
		{harness.ClientGo, "freeze"},
		{harness.StockManager, "freeze"},
		{harness.StockManager, "slow-write,lag"},
		{harness.DemoOperator, "freeze"},
		{harness.ControllerRuntime, "slow-write,lag"},
	} {
		t.Run(tc.program.Name()+"/"+tc.drills, func(t *testing.T) {
			t.Parallel()
			expectVerdicts(t, tc.program, tc.drills)
		})
	}
}

// expectVerdicts drills a program at its default timings, as a guest of the shared control plane.
func expectVerdicts(t *testing.T, program harness.Program, drills string) {
	s, page := newSite(t), filepath.Join(t.TempDir(), "report.html")
	r := start(t, nil, s.cluster, s.work, []string{"--json", "--report", page, "--only", drills}, operator(t, program))
	isPeer := slices.Contains(peers, program)
	code := 0
	if isPeer {
		code = 1
	}
	r.exits(code, "[1/", "Deleted 2 of the 2 objects", "the operator's own writes, which were to: configmaps")

	found := r.results()
	if l := found.Leases; len(l) != 1 || l[0].Name != s.namespace+"/demo-operator" || l[0].DurationSeconds != 15 || l[0].RenewedEverySeconds == nil {
		t.Errorf("it learned the Leases %+v", l)
	}
	var ran []string
	for _, d := range found.Drills {
		ran = append(ran, d.Name)
		var kinds []string
		for _, f := range d.Findings {
			kinds = append(kinds, f.Kind)
		}
		if want := peerFindings[d.Name]; isPeer && want != "" && !slices.Contains(kinds, want) {
			t.Errorf("%s found %q, want %s", d.Name, kinds, want)
		}
		if d.HandoverGapSeconds == nil || (d.ExitCode == nil) != (d.Name == "kill") && !isPeer {
			t.Errorf("%s has the gap %v and the exit code %v", d.Name, d.HandoverGapSeconds, d.ExitCode)
		}
	}
	if got := strings.Join(ran, ","); got != drills {
		t.Errorf("it ran %s", got)
	}

	html, err := os.ReadFile(page)
	must(t, err)
	if marked := strings.Contains(string(html), `<g class="bad">`); marked != isPeer {
		t.Errorf("the page marks bad writes: %t", marked)
	}
	if all := string(html) + r.stdout.String(); strings.Contains(all, "mirror.example.com") || strings.Contains(all, harness.ControlPlane().Config().BearerToken) {
		t.Error("the results hold a request's body or a token")
	}
	s.expectCleanedUp(t)
}

func (s site) expectCleanedUp(t *testing.T) {
	t.Helper()
	client := harness.ControlPlane().Client()
	leases, err := client.CoordinationV1().Leases(s.namespace).List(t.Context(), metav1.ListOptions{})
	must(t, err)
	sources, err := client.CoreV1().ConfigMaps(s.namespace).List(t.Context(), metav1.ListOptions{LabelSelector: harness.SourceLabel})
	must(t, err)
	// This control plane has no controller that would finish a namespace's deletion.
	target, err := client.CoreV1().Namespaces().Get(t.Context(), s.target, metav1.GetOptions{})
	must(t, err)
	if len(leases.Items) > 0 || len(sources.Items) > 0 || target.DeletionTimestamp == nil {
		t.Errorf("it left %d Leases, %d sources, and a namespace that is %s", len(leases.Items), len(sources.Items), target.Status.Phase)
	}
}

func TestAnOperatorWithoutWorkIsInconclusive(t *testing.T) {
	t.Parallel()
	start(t, nil, newSite(t).cluster, []string{"--only=term"}, operator(t, harness.ControllerRuntime)).
		exits(1, "INCONCLUSIVE term", "Give it work with --churn FILE", "1 drill: 0 passed, 1 inconclusive")
}
