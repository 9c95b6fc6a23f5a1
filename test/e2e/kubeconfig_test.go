package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// loadKubeconfig reads that one file. It avoids client-go's usual loaders, which
// fall back to $KUBECONFIG, to ~/.kube/config or to a Pod's own account.
func loadKubeconfig(path string) (*rest.Config, error) {
	if path == "" {
		return nil, errors.New("no cluster was named: run `make e2e E2E_KUBECONFIG=<file>` with the kubeconfig of a test cluster, " +
			"such as the one from `kind create cluster --kubeconfig <file>`. $KUBECONFIG and ~/.kube/config are never used")
	}
	file, err := clientcmd.LoadFromFile(path)
	if err == nil {
		err = clientcmd.ResolveLocalPaths(file)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the kubeconfig %s: %w", path, err)
	}
	if file.Contexts[file.CurrentContext] == nil {
		return nil, fmt.Errorf("the kubeconfig %s has no current context: choose one with `kubectl config use-context`", path)
	}
	cfg, err := clientcmd.NewDefaultClientConfig(*file, &clientcmd.ConfigOverrides{}).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("cannot use the kubeconfig %s: %w", path, err)
	}
	return cfg, nil
}

func TestOnlyTheNamedKubeconfigIsUsed(t *testing.T) {
	dir := t.TempDir()
	write := func(name, content string) string {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	kubeconfigOf := func(server string) string {
		return fmt.Sprintf(`{"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
			"clusters": [{"name": "c", "cluster": {"server": %q}}]}`, server)
	}
	t.Setenv("KUBECONFIG", write("default", kubeconfigOf("https://127.0.0.1/default")))

	for path, want := range map[string]string{
		write("named", kubeconfigOf("https://127.0.0.1/named")): "https://127.0.0.1/named",

		"":                            "E2E_KUBECONFIG=<file>",
		filepath.Join(dir, "missing"): "cannot read the kubeconfig",
		write("empty", ""):            "no current context",
	} {
		cfg, err := loadKubeconfig(path)
		got := fmt.Sprint(err)
		if err == nil {
			got = cfg.Host
		}
		if !strings.Contains(got, want) {
			t.Errorf("%q: got %s, want %s", path, got, want)
		}
	}
}
