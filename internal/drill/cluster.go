package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/manifest"
	"github.com/stepdown/stepdown/internal/drill/plain"
)

// A cluster is where the drills take place. The drill's own requests go straight to
// it, so they meet no fault and are not in the record.
type cluster struct {
	config    *rest.Config
	namespace string
	client    kubernetes.Interface
	applier   *manifest.Applier
	progress  io.Writer
	// own is nil in the cluster of --kubeconfig.
	own *controlplane.ControlPlane
	// provided has the namespaces that are known to exist there.
	provided map[string]bool
	// written names the resources that the operator has changed.
	written map[string]bool
}

func connect(ctx context.Context, opts Options) (_ *cluster, err error) {
	c := &cluster{progress: opts.Progress, provided: map[string]bool{}, written: map[string]bool{}}
	if opts.Kubeconfig == "" {
		err = c.startControlPlane(ctx)
	} else if err = c.join(ctx, opts.Kubeconfig); err != nil {
		err = fmt.Errorf("cannot use the kubeconfig %s: %s", opts.Kubeconfig, plain.Line(err.Error()))
	}
	if err != nil {
		return nil, err
	}
	c.namespace = cmp.Or(os.Getenv("POD_NAMESPACE"), c.namespace, metav1.NamespaceDefault)
	if c.applier, err = manifest.NewApplier(c.config, c.namespace, c.own == nil); err != nil {
		c.close(ctx)
		return nil, err
	}
	return c, nil
}

func (c *cluster) startControlPlane(ctx context.Context) (err error) {
	var programs controlplane.Programs
	if programs.Etcd, err = findProgram("etcd"); err != nil {
		return err
	}
	if programs.APIServer, err = findProgram("kube-apiserver"); err != nil {
		return err
	}
	fmt.Fprintln(c.progress, "Starting etcd and kube-apiserver.")
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	// envtest allows privileged Pods too.
	if c.own, err = controlplane.Start(ctx, programs, controlplane.Options{APIServerArgs: []string{"--allow-privileged"}}); err != nil {
		return fmt.Errorf("cannot start the control plane: %w", err)
	}
	c.config, c.client = c.own.Config(), c.own.Client()
	return nil
}

// findProgram returns the absolute path of a program of the control plane.
func findProgram(name string) (string, error) {
	where := "KUBEBUILDER_ASSETS is not set, and it is not on PATH"
	if dir := os.Getenv("KUBEBUILDER_ASSETS"); dir != "" {
		path, err := filepath.Abs(filepath.Join(dir, name))
		if _, lookErr := exec.LookPath(path); err == nil && lookErr == nil {
			return path, nil
		}
		where = fmt.Sprintf("it is neither in KUBEBUILDER_ASSETS (%s) nor on PATH", dir)
	}
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	return "", fmt.Errorf(`cannot find %s: %s.
Set KUBEBUILDER_ASSETS to a directory that has etcd and kube-apiserver, as in
  go install sigs.k8s.io/controller-runtime/tools/setup-envtest@latest
  export KUBEBUILDER_ASSETS=$(setup-envtest use -p path)
or name a test cluster with --kubeconfig`, name, where)
}

// join connects to the cluster of one file. It never falls back to another source,
// as clientcmd's usual rules would.
func (c *cluster) join(ctx context.Context, kubeconfig string) error {
	file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}).Load()
	if err != nil {
		return err
	}
	current := clientcmd.NewDefaultClientConfig(*file, &clientcmd.ConfigOverrides{})
	if c.config, err = current.ClientConfig(); clientcmd.IsEmptyConfig(err) {
		return errors.New("it has no current context that names a cluster")
	} else if err != nil {
		return err
	}
	// clientcmd would go on without credentials.
	if here := file.Contexts[file.CurrentContext]; here != nil && here.AuthInfo != "" && file.AuthInfos[here.AuthInfo] == nil {
		return fmt.Errorf("its current context names the user %q, who does not exist", here.AuthInfo)
	}
	if c.namespace, _, err = current.Namespace(); err != nil {
		return err
	}
	server, _, err := rest.DefaultServerUrlFor(c.config)
	if err != nil {
		return err
	}
	c.config.Host, c.config.QPS = strings.TrimSuffix(server.String(), "/"), -1
	if c.client, err = kubernetes.NewForConfig(c.config); err != nil {
		return err
	}
	fmt.Fprintf(c.progress, "Using the cluster at %s.\n", plain.Line(server.Host))
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	return c.client.Discovery().RESTClient().Get().AbsPath("/api").Do(ctx).Error()
}
