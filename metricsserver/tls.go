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
	"time"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/klog/v2"
)

// Polling sees a Secret volume swap a link further up the path, which a watch on
// the file would miss.
const reloadInterval = time.Second

// credentials are TLS settings that follow their files.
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
		// Not required in the handshake, so that probes can share the listener.
		base.ClientAuth = tls.VerifyClientCertIfGiven
		c.sources = append(c.sources, &source{what: "client CA", paths: []string{opts.ClientCAFile}, use: c.useClientCAs})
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

	// Each handshake gets its settings from here, which lets the CAs change and
	// keeps net/http from adding HTTP/2 to them.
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
		// A resumed session would carry on the verdict of the old CAs for days.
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
	if err := checkWhole(files[0]); err != nil {
		return err
	}
	pair, err := tls.X509KeyPair(files[0], files[1])
	if err == nil {
		c.certificate.Store(&pair)
	}
	return err
}

func (c *credentials) useClientCAs(files [][]byte) error {
	if err := checkWhole(files[0]); err != nil {
		return err
	}
	pool, err := certutil.NewPoolFromBytes(files[0])
	if err == nil {
		c.clientCAs.Store(pool)
	}
	return err
}

// checkWhole catches a chain that is cut short after its first certificate,
// which the parsers would accept.
func checkWhole(pem []byte) error {
	if bytes.Count(pem, []byte("-----BEGIN")) != bytes.Count(pem, []byte("-----END")) {
		return errors.New("the last PEM block is incomplete")
	}
	return nil
}

func (c *credentials) reloadUntilDone(ctx context.Context) {
	poll := time.NewTicker(reloadInterval)
	defer poll.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-poll.C:
			for _, s := range c.sources {
				s.reload(klog.FromContext(ctx))
			}
		}
	}
}

// A source is a set of files that are only of use together.
type source struct {
	what  string
	paths []string
	use   func(files [][]byte) error

	inUse     [][]byte
	complaint string // the last one logged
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
		s.complaint = ""
		if changed {
			logger.Info("Reloaded TLS files", "what", s.what, "paths", s.paths)
		}
	case err.Error() != s.complaint:
		s.complaint = err.Error()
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
