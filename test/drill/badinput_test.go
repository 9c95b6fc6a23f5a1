package drill_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/test/harness"
)

func TestBadUsage(t *testing.T) {
	t.Parallel()
	missing, notYAML := filepath.Join(t.TempDir(), "missing"), save(t, "bad.yaml", "a: [")
	noUser := save(t, "kubeconfig", `
current-context: here
contexts: [{name: here, context: {cluster: here, user: gone}}]
clusters: [{name: here, cluster: {server: "http://127.0.0.1:1"}}]`)
	for says, args := range map[string][]string{
		"name the operator's binary":        {},
		"unknown flag: --leader-elect":      {"--leader-elect", "/bin/sh"},
		`no drill "melt". The drills are`:   {"--only=term,melt", "--", "/bin/sh"},
		"does not exist. Build it first":    {"--", missing},
		"is not an executable file":         {"--", "testdata/source.yaml"},
		"bad.yaml, document 1":              {"--apply", notYAML, "--", "/bin/sh"},
		"has no {n}":                        {"--churn=testdata/namespace.yaml", "--", "/bin/sh"},
		"over the limit of 64 MiB":          {"--apply=/dev/zero", "--", "/bin/sh"},
		"- holds no objects":                {"--apply", "-", "--", "/bin/sh"},
		"--churn-period must be positive":   {"--churn-period=0s", "--", "/bin/sh"},
		"--env takes NAME=VALUE":            {"--env=PORT", "--", "/bin/sh"},
		"--logs: mkdir":                     {"--logs=/dev/null/logs", "--", "/bin/sh"},
		"--churn takes one file":            {"--churn=a.yaml", "--churn=b.yaml", "--", "/bin/sh"},
		"Repeat --apply":                    {"--apply", "a.yaml", "b.yaml", "--", "/bin/sh"},
		"--report: open":                    {"--report", missing + "/page.html", "--", "/bin/sh"},
		"--kubeconfig is empty":             {"--kubeconfig=", "--", "/bin/sh"},
		"cannot use the kubeconfig":         {"--kubeconfig", missing, "--", "/bin/sh"},
		`names the user "gone"`:             {"--kubeconfig", noUser, "--", "/bin/sh"},
		"export KUBEBUILDER_ASSETS=$(setup": {"--", "/bin/sh"},
	} {
		// The cluster in the caller's KUBECONFIG works, and must not be used.
		start(t, []string{"KUBECONFIG=" + newSite(t).cluster[1]}, args).exits(2, says)
	}
	start(t, nil, []string{"--help"}).exits(0, "second-term", "--churn FILE")
}

func TestAnOperatorThatCannotBeDrilled(t *testing.T) {
	t.Parallel()
	t.Run("never takes a Lease", func(t *testing.T) {
		t.Parallel()
		start(t, nil, newSite(t).cluster, operator(t, harness.DemoOperator, "--leader-elect=false")).exits(2, "did not ask for a Lease", "--leader-elect")
	})
	t.Run("exits at once", func(t *testing.T) {
		t.Parallel()
		// It shows what it was given, tries to clear the screen, and ends without a newline.
		script := `while read -r line; do case $line in *token:*) echo "$line";; esac; done <"$KUBECONFIG"
			printf '\033[2J%s %s %s %s' "$POD_NAME" "$POD_NAMESPACE" "$COLOUR" "${KUBERNETES_SERVICE_HOST-unset}"; exit 3`
		s := newSite(t)
		start(t, []string{"COLOUR=green", "KUBERNETES_SERVICE_HOST=127.0.0.1"}, s.cluster, []string{"--", "/bin/sh", "-c", script}).
			exits(2, "replica a exited with code 3", "token: (token)", `\x1b[2Jdrill-a `+s.namespace+" green unset")
	})
	t.Run("its namespace is missing", func(t *testing.T) {
		t.Parallel()
		start(t, nil, newSite(t).cluster, operator(t, harness.ClientGo, "--namespace=nowhere")).
			exits(2, "Create the namespace nowhere")
	})
	t.Run("another process holds its Lease", func(t *testing.T) {
		t.Parallel()
		s := newSite(t)
		_, err := harness.ControlPlane().Client().CoordinationV1().Leases(s.namespace).Create(t.Context(), &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Name: "demo-operator"},
			Spec:       coordinationv1.LeaseSpec{HolderIdentity: new("\x1b[2Jrival\n"), LeaseDurationSeconds: new(int32(3600))},
		}, metav1.CreateOptions{})
		must(t, err)
		start(t, nil, s.cluster, operator(t, harness.ClientGo)).exits(2, `is held by "\x1b[2Jrival\n"`)
	})
	t.Run("each replica has its own Lease", func(t *testing.T) {
		t.Parallel()
		start(t, nil, newSite(t).cluster, operator(t, harness.ClientGo, "--leader-elect-resource-name={name}")).exits(2, "do not compete")
	})
}

func TestAManifestThatTheServerRefuses(t *testing.T) {
	t.Parallel()
	for text, says := range map[string]string{
		"kind: ConfigMap\ndata: {count: 1}":                 "cannot apply ConfigMap x",
		"kind: Secret\nstringData: {password: 31415926535}": "cannot apply Secret x",
	} {
		r := start(t, nil, newSite(t).cluster, []string{"--apply", save(t, "x.yaml", "apiVersion: v1\nmetadata: {name: x}\n"+text), "--", "/bin/sh"})
		if r.exits(2, "x.yaml", says); strings.Contains(r.stderr.String(), "31415926535") {
			t.Error("it showed the Secret")
		}
	}
	unquoted := save(t, "x.yaml", "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: x}\ndata:\n  count: {n}")
	start(t, nil, newSite(t).cluster, []string{"--churn", unquoted}, operator(t, harness.ClientGo)).exits(2, `write "{n}" in quotes`)
}

func TestApplyInstallsACRDBeforeItsObjects(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	manifest := save(t, "all.yaml", strings.ReplaceAll(`
apiVersion: GROUP/v1
kind: Gadget
metadata: {name: sample}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: gadgets.GROUP}
spec:
  group: GROUP
  names: {kind: Gadget, plural: gadgets}
  scope: Namespaced
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
`, "GROUP", s.namespace+".example.com"))
	start(t, nil, s.cluster, []string{"--apply", filepath.Dir(manifest), "--", "/bin/sh", "-c", "exit"}).
		exits(2, "replica a exited with code 0", "Deleted 2 of the 2 objects")
}

func TestAGuestLeavesWhatWasThereBefore(t *testing.T) {
	t.Parallel()
	s, client := newSite(t), harness.ControlPlane().Client()
	sources, leases := client.CoreV1().ConfigMaps(s.namespace), client.CoordinationV1().Leases(s.namespace)
	source, err := sources.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "settings"}}, metav1.CreateOptions{})
	must(t, err)
	_, err = leases.Create(t.Context(), &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "demo-operator"}}, metav1.CreateOptions{})
	must(t, err)
	text, err := os.ReadFile("testdata/source.yaml")
	must(t, err)

	start(t, nil, s.cluster, s.work, []string{"--apply", save(t, "source.yaml", string(text))}, operator(t, harness.ClientGo)).
		exits(2, "ConfigMap settings is in the cluster already", "changes only what it has created")
	if now, err := sources.Get(t.Context(), "settings", metav1.GetOptions{}); err != nil || now.ResourceVersion != source.ResourceVersion {
		t.Errorf("the ConfigMap is now %v, %v", now, err)
	}
	if now, err := leases.Get(t.Context(), "demo-operator", metav1.GetOptions{}); err != nil || *now.Spec.HolderIdentity != "" {
		t.Errorf("the Lease is now %v, %v", now, err)
	}
}
