package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
)

const etcdDir = "etcd"

// BackUp copies etcd's data. It restarts etcd to do so, which holds up requests
// for a moment.
//
// restore puts the copy back without bumping the revision, as a careless
// administrator would: resource versions go backwards. It restarts etcd and the
// first kube-apiserver, and may be called once.
func (cp *ControlPlane) BackUp(ctx context.Context) (restore func(context.Context) error, err error) {
	backup, err := os.MkdirTemp(cp.dir, "backup-")
	if err != nil {
		return nil, err
	}
	live := filepath.Join(cp.dir, etcdDir)
	cp.etcd.Kill()
	if err := errors.Join(os.CopyFS(backup, os.DirFS(live)), cp.startEtcd(ctx)); err != nil {
		return nil, fmt.Errorf("backing up etcd: %w", err)
	}
	return func(ctx context.Context) error {
		cp.StopAPIServer()
		cp.etcd.Kill()
		if err := errors.Join(os.RemoveAll(live), os.Rename(backup, live), cp.startEtcd(ctx)); err != nil {
			return fmt.Errorf("restoring etcd: %w", err)
		}
		return cp.StartAPIServer(ctx)
	}, nil
}

func (cp *ControlPlane) startEtcd(ctx context.Context) (err error) {
	cp.etcd, err = cp.run("etcd", exec.Command(cp.programs.Etcd,
		"--data-dir="+etcdDir,
		"--listen-client-urls=http://"+cp.etcdAddress,
		"--advertise-client-urls=http://"+cp.etcdAddress,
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
	return cp.awaitReady(ctx, "etcd", cp.etcd, cp.etcdHealthy)
}

func (cp *ControlPlane) etcdHealthy(ctx context.Context) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+cp.etcdAddress+"/health", nil)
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
