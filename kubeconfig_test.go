package stepdown

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func kubeconfig(port int, cluster string) string {
	return fmt.Sprintf(`
current-context: here
contexts: [{name: here, context: {cluster: here, namespace: port-%d}}]
clusters: [{name: here, cluster: {server: "https://127.0.0.1:%[1]d", %s}}]
`, port, cluster)
}

func TestKubeconfigFlagComesBeforeTheEnvironment(t *testing.T) {
	t.Setenv("KUBECONFIG", "missing"+string(os.PathListSeparator)+write(t, "env", kubeconfig(1, "")))
	for path, port := range map[string]string{
		"":                                  "1",
		write(t, "flag", kubeconfig(2, "")): "2",
		write(t, "windows", "\ufeff"+strings.ReplaceAll(kubeconfig(3, ""), "\n", "\r\n")): "3",
	} {
		cfg, namespace, err := loadConfig(path)
		if err != nil || cfg.Host != "https://127.0.0.1:"+port || namespace != "port-"+port {
			t.Errorf("%q: got %v in %q and %v, want the port %s", path, cfg, namespace, err, port)
		}
	}
}

func TestBadKubeconfigNamesTheFileAndTheMend(t *testing.T) {
	for _, path := range []string{
		t.TempDir(),
		t.TempDir() + "/missing",
		write(t, "empty", ""),
		write(t, "malformed", "{{"),
		write(t, "bad-certificate", kubeconfig(1, "certificate-authority-data: bm8=")),
	} {
		t.Setenv("KUBECONFIG", path)
		for _, flag := range []string{path, ""} {
			if _, _, err := loadConfig(flag); err == nil || !strings.Contains(err.Error(), path) || !strings.Contains(err.Error(), "--kubeconfig") {
				t.Errorf("%s, with the flag %q: got %v", path, flag, err)
			}
		}
	}
}

func TestBrokenContextNamesTheCause(t *testing.T) {
	for want, edit := range map[string][2]string{
		`names the cluster "gone", which does not exist: its clusters are ["here"]`: {"cluster: here", "cluster: gone"},
		`current context "gone" does not exist`:                                     {"current-context: here", "current-context: gone"},
		`no current context: its contexts are ["here"]`:                             {"current-context: here", ""},
		`names the user "gone", who does not exist`:                                 {"cluster: here", "cluster: here, user: gone"},
		`imports k8s.io/client-go/plugin/pkg/client/auth`:                           {"contexts: [{name: here, context: {", "users: [{name: me, user: {auth-provider: {name: oidc}}}]\ncontexts: [{name: here, context: {user: me, "},
		`cluster "here" has no server`:                                              {"https://127.0.0.1:1", ""},
	} {
		path := write(t, "config", strings.Replace(kubeconfig(1, ""), edit[0], edit[1], 1))
		if _, _, err := loadConfig(path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
