package production

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

var mayReview = []rbacv1.PolicyRule{
	allow("create", "authentication.k8s.io", "tokenreviews"),
	allow("create", "authorization.k8s.io", "subjectaccessreviews"),
}

// A scraper is a client of secure metrics. Without a server it trusts any.
type scraper struct {
	token       string
	server, own *keyPair
}

func (c scraper) tlsConfig() *tls.Config {
	config := &tls.Config{InsecureSkipVerify: c.server == nil, RootCAs: x509.NewCertPool()}
	if c.server != nil {
		config.RootCAs.AppendCertsFromPEM(c.server.cert)
	}
	if c.own != nil {
		config.Certificates = []tls.Certificate{c.own.parsed}
	}
	return config
}

func metricsAddress(t *testing.T, r *replica.Replica) string {
	t.Helper()
	line, err := r.WaitLog(t.Context(), "Listening", "server", string(replica.Metrics))
	must(t, err)
	return line.Fields["address"]
}

func (c scraper) get(t *testing.T, r *replica.Replica, path string) (code int, body string) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+metricsAddress(t, r)+path, nil)
	must(t, err)
	if c.token != "" {
		req.Header.Set("Authorization", "Bearer "+c.token)
	}
	resp, err := (&http.Transport{TLSClientConfig: c.tlsConfig(), DisableKeepAlives: true}).RoundTrip(req)
	must(t, err)
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	must(t, err)
	return resp.StatusCode, string(data)
}

func (c scraper) expect(t *testing.T, r *harness.Actor, path string, want int, parts ...string) {
	t.Helper()
	code, body := c.get(t, r.Replica, path)
	if code != want {
		t.Errorf("%s of %s: got %d %.200q, want %d", path, r.Name, code, body, want)
	}
	contains(t, body, parts...)
}

func tokenOf(t *testing.T, namespace, account string) string {
	cfg, err := harness.ControlPlane().ServiceAccount(t.Context(), namespace, account)
	must(t, err)
	return cfg.BearerToken
}

// A keyPair is its own authority.
type keyPair struct {
	cert, key []byte
	parsed    tls.Certificate
}

func newKeyPair(t *testing.T) *keyPair {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: rand.Text()}, IPAddresses: []net.IP{{127, 0, 0, 1}}, NotAfter: time.Now().Add(time.Hour)}
	cert, certErr := x509.CreateCertificate(rand.Reader, template, template, public, private)
	key, keyErr := x509.MarshalPKCS8PrivateKey(private)
	must(t, certErr, keyErr)
	return &keyPair{
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}),
		tls.Certificate{Certificate: [][]byte{cert}, PrivateKey: private},
	}
}

// project updates a volume as the kubelet does, by the swap of one link.
func project(t *testing.T, volume string, files map[string][]byte) {
	version, next := t.TempDir(), filepath.Join(volume, "..next")
	for name, content := range files {
		must(t, os.WriteFile(filepath.Join(version, name), content, 0o600))
		if err := os.Symlink(filepath.Join("..data", name), filepath.Join(volume, name)); !os.IsExist(err) {
			must(t, err)
		}
	}
	must(t, os.Symlink(version, next), os.Rename(next, filepath.Join(volume, "..data")))
}

func TestTokenReviewOnLeaderAndStandby(t *testing.T) {
	s := parallel(t, append(slices.Clone(lasting), "--metrics-secure", "--metrics-pprof")...)
	grant(t, s.Namespace, mayReview...)
	grant(t, s.Target, rbacv1.PolicyRule{Verbs: []string{"get"}, NonResourceURLs: []string{"/metrics", "/debug/pprof/heap"}})
	prometheus, guest := scraper{token: tokenOf(t, s.Target, "prometheus")}, scraper{token: tokenOf(t, s.Namespace, "guest")}

	for leading, r := range []*harness.Actor{1: s.Leader("a"), 0: s.Standby("b")} {
		scraper{}.expect(t, r, "/metrics", 401)
		scraper{token: "forged"}.expect(t, r, "/metrics", 401)
		guest.expect(t, r, "/metrics", 403, "guest")
		prometheus.expect(t, r, "/debug/lifecycle", 403)
		prometheus.expect(t, r, "/debug/pprof/heap", 200)
		prometheus.expect(t, r, "/metrics", 200, fmt.Sprintf(`leader_election_master_status{name="mirror"} %d`, leading))

		lift := r.Proxy.Inject(proxy.Reset(), proxy.Resource("tokenreviews"))
		prometheus.expect(t, r, "/metrics", 200, `stepdown_refused_writes_total{name="mirror"} 0`)
		guest.expect(t, r, "/debug/lifecycle", 503)
		lift()
		probe(t, r, "/readyz", 200)
	}
	s.Settle()
}

func TestCertificatesAreReloaded(t *testing.T) {
	first, second, client, volume := newKeyPair(t), newKeyPair(t), newKeyPair(t), t.TempDir()
	project(t, volume, map[string][]byte{"tls.crt": first.cert, "tls.key": first.key, "ca.crt": client.cert})
	s := parallel(t, append(slices.Clone(lasting), "--metrics-secure", "--metrics-cert-path="+volume, "--metrics-client-ca="+filepath.Join(volume, "ca.crt"))...)
	a := s.Leader("a")
	scraper{server: first}.expect(t, a, "/metrics", 401)
	scraper{server: first, own: client}.expect(t, a, "/metrics", 200)

	project(t, volume, map[string][]byte{"tls.crt": second.cert, "tls.key": first.key, "ca.crt": client.cert})
	a.Says("keeping the old TLS files")
	scraper{server: first, own: client}.expect(t, a, "/metrics", 200)

	project(t, volume, map[string][]byte{"tls.crt": second.cert, "tls.key": second.key, "ca.crt": first.cert})
	a.Logs("Reloaded TLS files", "what", "certificate")
	a.Logs("Reloaded TLS files", "what", "client CA")
	scraper{server: second, own: client}.expect(t, a, "/metrics", 401)
	scraper{server: second, own: first}.expect(t, a, "/metrics", 200)
	s.Settle()
}

func TestAStalledClientHoldsNeitherTheHandoverNorTheExit(t *testing.T) {
	s := parallel(t, append(slices.Clone(lasting), "--metrics-secure", "--shutdown-timeout=20s")...)
	grant(t, s.Namespace, mayReview...)
	a, b := s.Leader("a"), s.Standby("b")

	// The server waits for the body that this request promises.
	conn, err := (&tls.Dialer{Config: scraper{}.tlsConfig()}).DialContext(context.Background(), "tcp", metricsAddress(t, a.Replica))
	must(t, err)
	defer conn.Close()
	must(t, errorOf(io.WriteString(conn, "GET /metrics HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer x\r\nContent-Length: 9\r\n\r\n")))
	a.Awaits(ever, proxy.Resource("tokenreviews"))

	a.Send(syscall.SIGTERM)
	b.Works()
	a.Exits(0)
	if a.Logs("Lease released").Index > a.Says("cutting off requests").Index {
		t.Error("the release waited for the client")
	}
	s.Settle()
}
