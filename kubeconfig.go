package stepdown

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/stepdown/stepdown/lifecycle"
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
	if err := checkCurrentContext(merged); err != nil {
		return nil, "", err
	}
	current := clientcmd.NewNonInteractiveClientConfig(*merged, "", &clientcmd.ConfigOverrides{}, rules)
	cfg, err := current.ClientConfig()
	if err != nil {
		return nil, "", err
	}
	// Report a bad certificate here, with the file's name, rather than later from
	// every client.
	if _, err := rest.TLSConfigFor(cfg); err != nil {
		if cfg.AuthProvider != nil {
			err = fmt.Errorf("%w (an auth provider works only in a program that imports k8s.io/client-go/plugin/pkg/client/auth)", err)
		}
		return nil, "", err
	}
	namespace, _, err := current.Namespace()
	return cfg, namespace, err
}

// checkCurrentContext follows the current context to its server. clientcmd reports
// most of these mistakes as an empty configuration.
func checkCurrentContext(config *clientcmdapi.Config) error {
	name := config.CurrentContext
	current := config.Contexts[name]
	switch {
	case clientcmdapi.IsConfigEmpty(config):
		return errors.New("it is missing or empty")
	case name == "":
		return fmt.Errorf("it has no current context: its contexts are %q", slices.Sorted(maps.Keys(config.Contexts)))
	case current == nil:
		return fmt.Errorf("its current context %q does not exist: its contexts are %q", name, slices.Sorted(maps.Keys(config.Contexts)))
	case config.Clusters[current.Cluster] == nil:
		return fmt.Errorf("its context %q names the cluster %q, which does not exist: its clusters are %q", name, current.Cluster, slices.Sorted(maps.Keys(config.Clusters)))
	case config.Clusters[current.Cluster].Server == "":
		return fmt.Errorf("its cluster %q has no server", current.Cluster)
	case current.AuthInfo != "" && config.AuthInfos[current.AuthInfo] == nil:
		// clientcmd would go on without credentials, and the server's 403s would point to RBAC.
		return fmt.Errorf("its context %q names the user %q, who does not exist: its users are %q", name, current.AuthInfo, slices.Sorted(maps.Keys(config.AuthInfos)))
	}
	return nil
}

// checkSameCluster is for a program that supplies its own config although
// --kubeconfig is set. That is fine if the config came from that file, through any
// of its contexts. Otherwise the operator would run against the wrong cluster.
func checkSameCluster(path string, cfg *rest.Config) error {
	config, err := (&clientcmd.ClientConfigLoadingRules{Precedence: filepath.SplitList(path)}).Load()
	if err != nil {
		return fmt.Errorf("cannot load the kubeconfig %s: %w: name a working one with --kubeconfig", path, err)
	}
	for _, cluster := range config.Clusters {
		if cluster.Server == cfg.Host {
			return nil
		}
	}
	return fmt.Errorf("%w: --kubeconfig=%s would be ignored, because the program uses the server %q, which is not in that file: "+
		"leave the flag out, or have the program leave Options.Config nil or clear Options.Kubeconfig", lifecycle.ErrUsage, path, cfg.Host)
}
