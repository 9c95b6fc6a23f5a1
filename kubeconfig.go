package stepdown

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// loadConfig tries path, $KUBECONFIG, the Pod's service account and
// ~/.kube/config, in that order. It avoids clientcmd's default rules for two
// reasons: they prefer the home directory's file to the service account, and they
// silently fall back to another source if $KUBECONFIG names a missing file.
func loadConfig(path string) (cfg *rest.Config, contextNamespace string, err error) {
	rules := clientcmd.ClientConfigLoadingRules{ExplicitPath: path}
	if path == "" {
		path = os.Getenv(clientcmd.RecommendedConfigPathEnvVar)
		if path == "" {
			if cfg, err = rest.InClusterConfig(); err == nil {
				return cfg, "", nil
			} else if !errors.Is(err, rest.ErrNotInCluster) {
				return nil, "", fmt.Errorf("cannot use the Pod's service account: %w: mount its token, or pass --kubeconfig", err)
			}
			path = clientcmd.RecommendedHomeFile
		}
		rules.Precedence = filepath.SplitList(path)
	}

	if cfg, contextNamespace, err = loadKubeconfig(&rules); err != nil {
		return nil, "", fmt.Errorf("cannot load the kubeconfig %s: %w: name a working one with --kubeconfig or KUBECONFIG", path, err)
	}
	return cfg, contextNamespace, nil
}

func loadKubeconfig(rules *clientcmd.ClientConfigLoadingRules) (*rest.Config, string, error) {
	merged, err := rules.Load()
	if err != nil {
		return nil, "", err
	}
	current := clientcmd.NewNonInteractiveClientConfig(*merged, "", &clientcmd.ConfigOverrides{}, rules)
	cfg, err := current.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, "", errors.New("it is missing or empty, or has no current context")
	} else if err != nil {
		return nil, "", err
	}
	// Report a bad certificate here, with the file's name, rather than later from
	// every client.
	if _, err := rest.TLSConfigFor(cfg); err != nil {
		return nil, "", err
	}
	namespace, _, err := current.Namespace()
	return cfg, namespace, err
}
