package production

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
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
	dir := t.TempDir()
	specFile, testsFile := filepath.Join(dir, "spec.yaml"), filepath.Join(dir, "tests.yaml")
	tests, err := os.ReadFile(deployDir + "/components/alerts/rules_test.yaml")
	must(t, err, os.WriteFile(testsFile, tests, 0o600), os.WriteFile(specFile, alertRules(t), 0o600))

	promtool(t, nil, "check", "rules", specFile)
	promtool(t, nil, "test", "rules", testsFile)
}

// This is the link that only the Prometheus Operator would follow.
func TestTheServiceMonitorGivesTheJobThatTheAlertsSelect(t *testing.T) {
	t.Parallel()
	type serviceMonitor struct {
		Spec struct {
			Selector  metav1.LabelSelector `json:"selector"`
			JobLabel  string               `json:"jobLabel"`
			Endpoints []struct {
				Port string `json:"port"`
			} `json:"endpoints"`
		} `json:"spec"`
	}
	objects := render(t, deployDir+"/full")
	monitor, service := find[serviceMonitor](t, objects, "ServiceMonitor", operatorName).Spec, find[corev1.Service](t, objects, "Service", operatorName)
	selector, err := metav1.LabelSelectorAsSelector(&monitor.Selector)
	must(t, err)
	if selector.Empty() || !selector.Matches(labels.Set(service.Labels)) || monitor.Endpoints[0].Port != service.Spec.Ports[0].Name {
		t.Errorf("%+v does not find the Service %v", monitor, service)
	}
	for _, metric := range metricsInAlerts(t) {
		contains(t, string(alertRules(t)), metric+`job=\"`+service.Labels[monitor.JobLabel]+`\"`)
	}
}
