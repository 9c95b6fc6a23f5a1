package metricsserver

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"sync/atomic"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/filewatch"
)

// credentials are the server's TLS settings, which are reloaded when their files
// change.
type credentials struct {
	config  *tls.Config
	sources []*source

	certificate atomic.Pointer[tls.Certificate]
	clientCAs   atomic.Pointer[x509.CertPool]
}

func loadCredentials(opts Options) (*credentials, error) {
	c := &credentials{}
	base := &tls.Config{MinVersion: tls.VersionTLS12, NextProtos: []string{"http/1.1"}}
	if opts.ClientCAFile != "" {
		// The handshake must not require a certificate, because the kubelet's probes
		// may share the listener. requireClientCertificate enforces it instead.
		base.ClientAuth = tls.VerifyClientCertIfGiven
		c.sources = append(c.sources, &source{what: "client CA", paths: []string{opts.ClientCAFile}, use: c.useClientCAs})
	} else if opts.ReviewClientCerts {
		base.ClientAuth = tls.RequestClientCert // The filter verifies it.
	}
	if opts.TLS != nil {
		opts.TLS(base)
	}
	if !hasCertificate(base) {
		base.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.certificate.Load(), nil }
		if opts.CertFile != "" {
			c.sources = append(c.sources, &source{what: "certificate", paths: []string{opts.CertFile, opts.KeyFile}, use: c.usePair})
		} else if err := c.selfSign(); err != nil {
			return nil, fmt.Errorf("making a self-signed certificate: %w", err)
		}
	}
	for _, s := range c.sources {
		if _, err := s.load(); err != nil {
			return nil, fmt.Errorf("cannot load the metrics %s from %q: %w: name readable PEM files", s.what, s.paths, err)
		}
	}

	// Choose the settings for each handshake. That lets the client CAs change, and
	// stops net/http from enabling HTTP/2.
	c.config = &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		return c.forClient(base, hello)
	}}
	return c, nil
}

func (c *credentials) forClient(config *tls.Config, hello *tls.ClientHelloInfo) (*tls.Config, error) {
	if config.GetConfigForClient != nil {
		chosen, err := config.GetConfigForClient(hello)
		if err != nil {
			return nil, err
		}
		if chosen != nil {
			config = chosen
		}
	}
	if pool := c.clientCAs.Load(); pool != nil {
		config = config.Clone()
		config.ClientCAs = pool
		config.ClientAuth = max(config.ClientAuth, tls.VerifyClientCertIfGiven)
		// A resumed session skips verification, so a client could keep its access for
		// days after its CA was removed.
		config.SessionTicketsDisabled = true
	}
	return config, nil
}

func hasCertificate(config *tls.Config) bool {
	return len(config.Certificates) > 0 || config.GetCertificate != nil || config.GetConfigForClient != nil
}

func (c *credentials) selfSign() error {
	cert, key, err := certutil.GenerateSelfSignedCertKey("localhost", []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback}, nil)
	if err != nil {
		return err
	}
	return c.usePair([][]byte{cert, key})
}

func (c *credentials) usePair(files [][]byte) error {
	if err := checkPEMComplete(files[0]); err != nil {
		return err
	}
	pair, err := tls.X509KeyPair(files[0], files[1])
	if err == nil {
		c.certificate.Store(&pair)
	}
	return err
}

func (c *credentials) useClientCAs(files [][]byte) error {
	if err := checkPEMComplete(files[0]); err != nil {
		return err
	}
	pool, err := certutil.NewPoolFromBytes(files[0])
	if err == nil {
		c.clientCAs.Store(pool)
	}
	return err
}

// checkPEMComplete detects a half-written certificate chain. The parsers would
// accept one that is cut off after its first certificate.
func checkPEMComplete(pem []byte) error {
	if bytes.Count(pem, []byte("-----BEGIN")) != bytes.Count(pem, []byte("-----END")) {
		return errors.New("the last PEM block is incomplete")
	}
	return nil
}

func (c *credentials) reloadUntilDone(ctx context.Context) {
	_ = filewatch.Poll(ctx, func() bool { // it returns only when ctx ends
		for _, s := range c.sources {
			s.reload(klog.FromContext(ctx))
		}
		return false
	})
}

// A source is a set of files that must be loaded together, such as a certificate
// and its key.
type source struct {
	what  string
	paths []string
	use   func(files [][]byte) error

	inUse     [][]byte
	lastError string // kept so that the same error is logged only once
}

func (s *source) load() (changed bool, err error) {
	files := make([][]byte, len(s.paths))
	for i, path := range s.paths {
		if files[i], err = os.ReadFile(path); err != nil {
			return false, err
		}
	}
	if slices.EqualFunc(files, s.inUse, bytes.Equal) {
		return false, nil
	}
	if err := s.use(files); err != nil {
		return false, err
	}
	s.inUse = files
	return true, nil
}

func (s *source) reload(logger klog.Logger) {
	changed, err := s.load()
	switch {
	case err == nil:
		s.lastError = ""
		if changed {
			logger.Info("Reloaded TLS files", "what", s.what, "paths", s.paths)
		}
	case err.Error() != s.lastError:
		s.lastError = err.Error()
		logger.Info("Warning: keeping the old TLS files, since the new ones do not load", "what", s.what, "paths", s.paths, "err", err)
	}
}

func requireClientCertificate(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.TLS == nil || len(r.TLS.VerifiedChains) == 0 {
			http.Error(w, "Unauthorized: present a client certificate", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}
