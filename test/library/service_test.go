package library

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"k8s.io/client-go/util/cert"

	"github.com/stepdown/stepdown/internal/loopback"
	"github.com/stepdown/stepdown/internal/replica"
	"github.com/stepdown/stepdown/test/harness"
)

// A service stands in for a Service in front of the replicas' webhooks. Each new
// connection goes to the endpoint of the moment, and stays there.
type service struct {
	t        *testing.T
	s        *harness.Scenario
	url      string
	caBundle []byte
	certDir  string
	endpoint atomic.Pointer[net.TCPAddr]
}

func newService(t *testing.T, s *harness.Scenario) *service {
	listener, err := loopback.Listen()
	s.Must(err)
	certificate, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	s.Must(err)
	svc := &service{t: t, s: s, url: "https://" + listener.Addr().String(), caBundle: certificate, certDir: t.TempDir()}
	s.Must(os.WriteFile(filepath.Join(svc.certDir, "tls.crt"), certificate, 0o600))
	s.Must(os.WriteFile(filepath.Join(svc.certDir, "tls.key"), key, 0o600))

	var serving sync.WaitGroup
	t.Cleanup(serving.Wait)
	context.AfterFunc(t.Context(), func() { _ = listener.Close() })
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serving.Go(func() { svc.forward(conn) })
		}
	})
	return svc
}

func (svc *service) forward(client net.Conn) {
	defer client.Close()
	endpoint := svc.endpoint.Load()
	if endpoint == nil {
		return
	}
	server, err := net.DialTCP("tcp", nil, endpoint)
	if err != nil {
		return
	}
	defer server.Close()
	defer context.AfterFunc(svc.t.Context(), func() { _ = server.Close() })()
	go func() {
		_, _ = io.Copy(server, client)
		_ = server.CloseWrite()
	}()
	_, _ = io.Copy(client, server)
}

// start returns a replica once it is ready, and a way to make it the endpoint.
func (svc *service) start(name string, args ...string) (_ *harness.Actor, route func()) {
	address, err := loopback.FreeAddress()
	svc.s.Must(err)
	r := svc.s.Start(name, append(args, fmt.Sprint("--webhook-port=", address.Port), "--webhook-cert-path="+svc.certDir,
		"--leader-elect-resource-namespace="+svc.s.Namespace, "--group="+widgets(svc.s).Group)...)
	eventually(svc.t, svc.s, func(ctx context.Context) error {
		status, body, err := r.Get(ctx, replica.Probes, "/readyz")
		if err == nil && status != http.StatusOK {
			return fmt.Errorf("%s is not ready: %s", name, body)
		}
		return err
	})
	return r, func() { svc.endpoint.Store(address) }
}
