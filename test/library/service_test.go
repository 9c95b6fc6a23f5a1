package library

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/client-go/util/cert"

	"github.com/stepdown/stepdown/internal/drill/loopback"
	"github.com/stepdown/stepdown/internal/drill/replica"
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
	relay    *loopback.Relay
}

func newService(t *testing.T, s *harness.Scenario) *service {
	relay, err := loopback.NewRelay("")
	s.Must(err)
	t.Cleanup(relay.Close)
	certificate, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	s.Must(err)
	svc := &service{t: t, s: s, url: "https://" + relay.Address(), relay: relay, caBundle: certificate, certDir: t.TempDir()}
	s.Must(os.WriteFile(filepath.Join(svc.certDir, "tls.crt"), certificate, 0o600))
	s.Must(os.WriteFile(filepath.Join(svc.certDir, "tls.key"), key, 0o600))
	return svc
}

// start returns a replica once it is ready, and a way to make it the endpoint.
func (svc *service) start(name string, args ...string) (_ *harness.Actor, route func()) {
	address, err := loopback.FreeAddress()
	svc.s.Must(err)
	r := svc.s.Start(name, append(args, fmt.Sprint("--webhook-port=", address.Port), "--webhook-cert-path="+svc.certDir,
		"--leader-elect-resource-namespace="+svc.s.Namespace, "--group="+svc.s.Widgets().Group)...)
	svc.s.Eventually(func(ctx context.Context) error {
		status, body, err := r.Get(ctx, replica.Probes, "/readyz")
		if err == nil && status != http.StatusOK {
			return fmt.Errorf("%s is not ready: %s", name, body)
		}
		return err
	})
	return r, func() { svc.relay.Route(address.String()) }
}
