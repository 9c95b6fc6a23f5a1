package production

import (
	"cmp"
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/rand"
	"sigs.k8s.io/kustomize/api/types"

	"github.com/stepdown/stepdown/test/kustomize"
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

type serviceMonitor struct {
	Spec struct {
		Selector  metav1.LabelSelector `json:"selector"`
		JobLabel  string               `json:"jobLabel"`
		Endpoints []struct {
			Port          string `json:"port"`
			Authorization struct {
				Credentials corev1.SecretKeySelector `json:"credentials"`
			} `json:"authorization"`
			BearerTokenFile string `json:"bearerTokenFile"`
			TLSConfig       struct {
				CAFile   string `json:"caFile"`
				CertFile string `json:"certFile"`
				KeyFile  string `json:"keyFile"`
			} `json:"tlsConfig"`
		} `json:"endpoints"`
	} `json:"spec"`
}

// This is the link that only the Prometheus Operator would follow.
func TestTheServiceMonitorGivesTheJobThatTheAlertsSelect(t *testing.T) {
	t.Parallel()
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

// OpenShift's user-workload Prometheus sets arbitraryFSAccessThroughSMs.deny, and
// the Prometheus Operator then rejects a ServiceMonitor with any of these fields.
func TestTheServiceMonitorNamesNoFile(t *testing.T) {
	t.Parallel()
	for _, e := range find[serviceMonitor](t, render(t, deployDir+"/full"), "ServiceMonitor", operatorName).Spec.Endpoints {
		if file := cmp.Or(e.BearerTokenFile, e.TLSConfig.CAFile, e.TLSConfig.CertFile, e.TLSConfig.KeyFile); file != "" {
			t.Errorf("the endpoint %s names the file %s", e.Port, file)
		}
	}
}

// The test follows the references from the ServiceMonitor to a ServiceAccount, under
// an overlay that renames everything. It requests that account's token itself,
// because this control plane has no controller to fill in the Secret.
func TestTheServiceMonitorsTokenMayScrape(t *testing.T) {
	s := parallel(t, lasting...)
	grant(t, s.Namespace, mayReview...)
	operator := s.Leader("a", "--metrics-secure")

	namespace := "scraped-" + rand.String(5)
	rendered, err := kustomize.RenderOverlay(types.Kustomization{Namespace: namespace, NameSuffix: "-" + namespace, Resources: []string{deployDir + "/full"}})
	must(t, err)
	credentials := find[serviceMonitor](t, rendered, "ServiceMonitor", operatorName+"-"+namespace).Spec.Endpoints[0].Authorization.Credentials
	objects := apply(t, slices.DeleteFunc(rendered, func(o *unstructured.Unstructured) bool {
		return o.GroupVersionKind().Group == "monitoring.coreos.com"
	}))

	secret := find[corev1.Secret](t, objects, "Secret", credentials.Name)
	if secret.Type != corev1.SecretTypeServiceAccountToken || credentials.Key != corev1.ServiceAccountTokenKey {
		t.Fatalf("Kubernetes puts no token in the key %q of a Secret of type %q", credentials.Key, secret.Type)
	}
	account := find[corev1.ServiceAccount](t, objects, "ServiceAccount", secret.Annotations[corev1.ServiceAccountNameKey])
	awaitAccess(t, namespace, account.Name, rbacv1.PolicyRule{Verbs: []string{"get"}, NonResourceURLs: []string{"/metrics"}})
	prometheus := scraper{token: tokenOf(t, namespace, account.Name)}
	prometheus.expect(t, operator, "/metrics", http.StatusOK, "leader_election_master_status")
	prometheus.expect(t, operator, "/debug/lifecycle", http.StatusForbidden)

	// The alerts send whoever is on call to that page.
	bind(t, s.Target, operatorName+"-debug-reader-"+namespace)
	scraper{token: tokenOf(t, s.Target, "on-call")}.expect(t, operator, "/debug/lifecycle", http.StatusOK, "leading")
}
