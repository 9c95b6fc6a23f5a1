package metricsserver

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stepdown/stepdown/internal/filewatch"
)

// An identity is a certificate that is its own authority.
type identity struct {
	cert, key []byte
	pair      tls.Certificate
}

func newIdentity(t *testing.T, name string) identity {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, DNSNames: []string{"localhost"}, NotAfter: time.Now().Add(time.Hour)}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	must(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	must(t, err)
	return identity{
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}),
		tls.Certificate{Certificate: [][]byte{cert}, PrivateKey: private},
	}
}

// trusting returns the settings of a client that accepts only server.
func trusting(server identity, own ...tls.Certificate) *tls.Config {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(server.cert)
	return &tls.Config{RootCAs: roots, Certificates: own}
}

// A volume changes as a mounted Secret does: by the swap of a link.
type volume string

func (v volume) path(name string) string { return filepath.Join(string(v), "..data", name) }

func (v volume) options() Options {
	return Options{Secure: true, CertFile: v.path("tls.crt"), KeyFile: v.path("tls.key")}
}

// swap returns once a running server has had the time to look several times.
func (v volume) swap(t *testing.T, cert, key, ca []byte) {
	next, link := t.TempDir(), filepath.Join(string(v), "..next")
	for name, content := range map[string][]byte{"tls.crt": cert, "tls.key": key, "ca.crt": ca} {
		if content != nil {
			must(t, os.WriteFile(filepath.Join(next, name), content, 0o600))
		}
	}
	synctest.Wait()
	must(t, errors.Join(os.Symlink(next, link), os.Rename(link, v.path(""))))
	time.Sleep(3 * filewatch.Interval)
}

func TestCertificateReload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old, next, secret := newIdentity(t, "old"), newIdentity(t, "next"), volume(t.TempDir())
		secret.swap(t, old.cert, old.key, nil)
		p := newProcess(t, secret.options()).start()
		for _, step := range []struct {
			name      string
			cert, key []byte
			served    identity
			warnings  int
		}{
			{"unchanged", old.cert, old.key, old, 0},
			{"a new certificate with the old key", next.cert, old.key, old, 1},
			{"no key", next.cert, nil, old, 2},
			{"a chain cut short", slices.Concat(next.cert, old.cert[:100]), next.key, old, 3},
			{"the new pair", next.cert, next.key, next, 3},
		} {
			secret.swap(t, step.cert, step.key, nil)
			if code, body := p.get(secureURL+"/metrics", trusting(step.served)); code != 200 {
				t.Errorf("%s: got %d %s", step.name, code, body)
			}
			if got := strings.Count(p.log.String(), "keeping the old TLS files"); got != step.warnings {
				t.Errorf("%s: %d warnings so far, want %d", step.name, got, step.warnings)
			}
		}
		p.expect(probesURL+"/readyz", 200)
	})
}

func TestClientCertificates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, first, second, secret := newIdentity(t, "server"), newIdentity(t, "first"), newIdentity(t, "second"), volume(t.TempDir())
		secret.swap(t, server.cert, server.key, first.cert)
		opts := secret.options()
		opts.ClientCAFile, opts.ProbeAddress = secret.path("ca.crt"), defaultMetricsAddress
		p := newProcess(t, opts).start()

		clients := []*tls.Config{trusting(server), trusting(server, first.pair), trusting(server, second.pair)}
		for _, client := range clients {
			client.ClientSessionCache = tls.NewLRUClientSessionCache(1)
		}
		expect := func(path string, want ...int) {
			t.Helper()
			for i, client := range clients {
				if code, body := p.get(secureURL+path, client); code != want[i] {
					t.Errorf("%s, client %d: got %d %.80q, want %d", path, i, code, body, want[i])
				}
			}
		}
		expect("/metrics", 401, 200, 401)
		expect("/readyz", 200, 200, 200)
		secret.swap(t, server.cert, server.key, second.cert)
		expect("/metrics", 401, 401, 200)
	})
}

func TestTLSSettings(t *testing.T) {
	own := newIdentity(t, "own")
	for name, tc := range map[string]struct {
		hook   func(*tls.Config)
		offers uint16
		want   string // the name in the certificate and the protocol
	}{
		"self-signed, without HTTP/2": {nil, tls.VersionTLS12, "localhost http/1.1"},
		"an old version":              {nil, tls.VersionTLS11, "refused"},
		"a raised minimum":            {func(c *tls.Config) { c.MinVersion = tls.VersionTLS13 }, tls.VersionTLS12, "refused"},
		"the hook's certificate and protocols": {func(c *tls.Config) {
			c.Certificates, c.NextProtos = []tls.Certificate{own.pair}, []string{"h2"}
		}, tls.VersionTLS13, "own h2"},
		"the hook's choice for each client": {func(c *tls.Config) {
			c.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
				return &tls.Config{Certificates: []tls.Certificate{own.pair}}, nil
			}
		}, tls.VersionTLS13, "own "},
	} {
		inBubble(t, name, func(t *testing.T) {
			p := newProcess(t, Options{Secure: true, TLS: tc.hook}).start()
			pipe, err := p.dial(t.Context(), "tcp", defaultMetricsAddress)
			must(t, err)
			defer pipe.Close()
			conn := tls.Client(pipe, &tls.Config{
				InsecureSkipVerify: true, MinVersion: tls.VersionTLS10, MaxVersion: tc.offers, NextProtos: []string{"h2", "http/1.1"},
			})
			got := "refused"
			if conn.Handshake() == nil {
				subject, _, _ := strings.Cut(conn.ConnectionState().PeerCertificates[0].Subject.CommonName, "@")
				got = subject + " " + conn.ConnectionState().NegotiatedProtocol
			}
			if got != tc.want {
				t.Errorf("got %q, want %q", got, tc.want)
			}
		})
	}
}

func TestMissingFilesFailTheStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProcess(t, volume(t.TempDir()).options()).start()
		if err := p.wait(); !errors.Is(err, os.ErrNotExist) || !strings.Contains(err.Error(), "tls.crt") {
			t.Errorf("got %v", err)
		}
		p.expect(probesURL+"/readyz", 0, "refused")
	})
}
