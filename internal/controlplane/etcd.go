package controlplane

import (
	"context"
	"errors"
	"net/http"
	"os/exec"

	"github.com/stepdown/stepdown/internal/loopback"
)

func (cp *ControlPlane) startEtcd(ctx context.Context) error {
	address, err := loopback.FreeAddress()
	if err != nil {
		return err
	}
	cp.etcdURL = "http://" + address.String()
	cp.etcd, err = cp.run(exec.Command(cp.programs.Etcd,
		"--data-dir=etcd",
		"--listen-client-urls="+cp.etcdURL,
		"--advertise-client-urls="+cp.etcdURL,
		"--listen-peer-urls=http://127.0.0.1:0",
		"--unsafe-no-fsync",
		"--log-level=error",
		// A single member waits out an election timeout before it elects itself.
		"--heartbeat-interval=20",
		"--election-timeout=200",
	))
	if err != nil {
		return err
	}
	return cp.awaitReady(ctx, cp.programs.Etcd, cp.etcd, cp.etcdHealthy)
}

func (cp *ControlPlane) etcdHealthy(ctx context.Context) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, cp.etcdURL+"/health", nil)
	if err != nil {
		return err
	}
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return errors.New(resp.Status)
	}
	return nil
}
