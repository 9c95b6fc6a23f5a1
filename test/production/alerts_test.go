package production

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
)

// alertRules returns the PrometheusRule's spec, which is a rule file.
func alertRules(t *testing.T) []byte {
	type prometheusRule struct {
		Spec json.RawMessage `json:"spec"`
	}
	return find[prometheusRule](t, render(t, deployDir+"/full"), "PrometheusRule", operatorName).Spec
}

// metricsInAlerts returns each name with the brace that follows it.
func metricsInAlerts(t *testing.T) []string {
	names := regexp.MustCompile(`\w+_\w+\{`).FindAllString(string(alertRules(t)), -1)
	if len(names) == 0 {
		t.Fatal("the alerts name no metric")
	}
	return names
}

func TestAlerts(t *testing.T) {
	t.Parallel()
	promtool, err := exec.LookPath("promtool")
	if err != nil {
		t.Fatal("promtool is not on PATH: it comes with Prometheus, for example in Debian's package prometheus")
	}
	dir := t.TempDir()
	tests, err := os.ReadFile(deployDir + "/components/alerts/rules_test.yaml")
	must(t, err, os.WriteFile(filepath.Join(dir, "tests.yaml"), tests, 0o600), os.WriteFile(filepath.Join(dir, "spec.yaml"), alertRules(t), 0o600))

	for verb, file := range map[string]string{"check": "spec.yaml", "test": "tests.yaml"} {
		if output, err := exec.CommandContext(t.Context(), promtool, verb, "rules", filepath.Join(dir, file)).CombinedOutput(); err != nil {
			t.Errorf("promtool %s rules: %v\n%s", verb, err, output)
		}
	}
}
