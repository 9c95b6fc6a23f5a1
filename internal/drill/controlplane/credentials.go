package controlplane

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/keyutil"

	"github.com/stepdown/stepdown/internal/drill/loopback"
)

const (
	certFile       = "serving.crt"
	keyFile        = "serving.key"
	signingKeyFile = "service-accounts.key"
	tokenFile      = "tokens.csv"
)

func (cp *ControlPlane) createCredentials(address string) error {
	certificate, key, err := loopback.Certificate()
	if err != nil {
		return err
	}
	signingKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	token := rand.Text()
	for name, content := range map[string][]byte{
		certFile:       certificate,
		keyFile:        key,
		signingKeyFile: signingKey,
		tokenFile:      []byte(token + ",admin,admin,system:masters\n"),
	} {
		if err := os.WriteFile(filepath.Join(cp.dir, name), content, 0o600); err != nil {
			return err
		}
	}

	cp.admin = &rest.Config{
		Host:            "https://" + address,
		BearerToken:     token,
		TLSClientConfig: rest.TLSClientConfig{CAData: certificate},
		QPS:             -1,
	}
	httpClient, err := rest.HTTPClientFor(cp.admin)
	if err != nil {
		return err
	}
	cp.closeIdle = func() { utilnet.CloseIdleConnectionsFor(httpClient.Transport) }
	cp.client, err = kubernetes.NewForConfigAndClient(cp.admin, httpClient)
	return err
}

// ServiceAccount returns a configuration that authenticates as the named
// ServiceAccount, which it creates if need be. It grants no permissions.
func (cp *ControlPlane) ServiceAccount(ctx context.Context, namespace, name string) (*rest.Config, error) {
	accounts := cp.client.CoreV1().ServiceAccounts(namespace)
	_, err := accounts.Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return nil, fmt.Errorf("creating ServiceAccount %s/%s: %w", namespace, name, err)
	}
	const week = 7 * 24 * 60 * 60
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(week))}}
	token, err := accounts.CreateToken(ctx, name, request, metav1.CreateOptions{})
	if err != nil {
		return nil, fmt.Errorf("requesting a token for %s/%s: %w", namespace, name, err)
	}
	cfg := cp.Config()
	cfg.BearerToken = token.Status.Token
	return cfg, nil
}

// WriteKubeconfig writes the host, certificate authority and token of cfg to
// path, as a kubeconfig whose current context is in namespace.
func WriteKubeconfig(path string, cfg *rest.Config, namespace string) error {
	const name = "stepdown"
	return clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: cfg.Host, CertificateAuthorityData: cfg.CAData}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Token: cfg.BearerToken}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name, Namespace: namespace}},
		CurrentContext: name,
	}, path)
}
