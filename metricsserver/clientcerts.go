package metricsserver

import (
	"context"
	"crypto/x509"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
)

// The API server publishes the CAs of its own client certificates here.
const (
	authenticationConfigMap = "extension-apiserver-authentication"
	clientCAKey             = "client-ca-file"
)

type reviewCertificatesKey struct{}

// reviewCertificates tells the review filter that a client certificate may stand
// in for a token. Without it, a server with a client CA and a filter needs both.
func reviewCertificates(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), reviewCertificatesKey{}, true)))
	})
}

// certificateUser returns the user and groups in the request's client certificate,
// which it reads as the API server does. user is empty if there is no certificate
// that we trust.
func (r *reviewer) certificateUser(req *http.Request) (user string, groups []string, err error) {
	if req.Context().Value(reviewCertificatesKey{}) == nil || req.TLS == nil || len(req.TLS.PeerCertificates) == 0 {
		return "", nil, nil
	}
	chain := req.TLS.PeerCertificates
	// If there is a ClientCAFile, the handshake has verified the chain already.
	if len(req.TLS.VerifiedChains) == 0 {
		roots, err := r.clusterCAs.get(req.Context())
		if err != nil {
			return "", nil, err
		}
		opts := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
		for _, intermediate := range chain[1:] {
			opts.Intermediates.AddCert(intermediate)
		}
		if _, err := chain[0].Verify(opts); err != nil {
			return "", nil, nil
		}
	}
	subject := chain[0].Subject
	return subject.CommonName, append(slices.Clone(subject.Organization), "system:authenticated"), nil
}

// clusterCAs reads the cluster's client CAs on demand, and caches them for as long
// as an approval, so that a rotation takes effect within a minute.
type clusterCAs struct {
	configMaps coreclient.ConfigMapInterface

	mu      sync.Mutex
	pool    *x509.CertPool
	err     error
	expires time.Time
}

func (c *clusterCAs) get(ctx context.Context) (*x509.CertPool, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Now().Before(c.expires) {
		return c.pool, c.err
	}
	// The result is shared, so one client that disconnects must not spoil it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reviewTimeout)
	defer cancel()
	configMap, err := c.configMaps.Get(ctx, authenticationConfigMap, metav1.GetOptions{})
	if err != nil {
		c.err = fmt.Errorf("reading the cluster's client CA: %w: bind the Role extension-apiserver-authentication-reader in kube-system, or give a client CA file", err)
		c.expires = time.Now().Add(deniedTTL)
		return nil, c.err
	}
	// The pool is never nil, because that would mean the system's roots.
	c.pool, c.err, c.expires = x509.NewCertPool(), nil, time.Now().Add(allowedTTL)
	c.pool.AppendCertsFromPEM([]byte(configMap.Data[clientCAKey]))
	return c.pool, nil
}
