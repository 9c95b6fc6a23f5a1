package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/bench/peer"
)

func catchUp(a activity, n int) measure {
	return measure{"Catch-up", objects(n) + ", " + a.name, seconds}
}

func (a activity) inLists(n int) measure {
	return measure{"Handover in metadata lists", objects(n) + ", " + a.name, quotient}
}

func (b *bench) compareWithList(n int) {
	for _, c := range ours {
		for _, a := range activities {
			b.record(a.inLists(n), c, b.sample(a.handover(n), c).Median()/b.sample(metadataList(n), c).Median())
		}
	}
}

func metadataList(n int) measure {
	return measure{"Catch-up", objects(n) + ", one metadata list", seconds}
}

// catchUpTime reads the log of a replica that has won once.
func catchUpTime(ctx context.Context, r *replica.Replica) (time.Duration, error) {
	began, err := r.WaitLog(ctx, "Phase changed", "phase", "catching-up")
	if err != nil {
		return 0, err
	}
	ended, err := r.WaitLog(ctx, "Phase changed", "phase", "leading")
	return ended.Time.Sub(began.Time), err
}

// sampleList reads what a new leader has to catch up with.
func (b *bench) sampleList(ctx context.Context, f *fleet, n int) error {
	p, err := proxy.Start("lister", f.Account, &proxy.Recorder{})
	if err != nil {
		return err
	}
	defer p.Close()
	cfg := p.Config()
	cfg.DisableCompression = true
	client, err := rest.HTTPClientFor(cfg)
	if err != nil {
		return err
	}
	// This opens the connection, as a standby's watches have.
	if err := fetchMetadata(ctx, client, cfg.Host+"/version"); err != nil {
		return err
	}

	job := peer.Job{Namespace: f.Namespace}
	collections := []string{
		cfg.Host + "/api/v1/namespaces/" + f.Namespace + "/configmaps?labelSelector=" + url.QueryEscape(job.Sources().String()),
		cfg.Host + "/api/v1/configmaps?labelSelector=" + url.QueryEscape(job.Copies().String()),
	}
	// A catch-up follows a Lease write, which the server's cache of ConfigMaps has
	// to get past. So does this list.
	if _, err := f.leader.Await(ctx, time.Now().Add(settling), proxy.Claim, proxy.Succeeded); err != nil {
		return err
	}
	began := time.Now()
	err = together(collections, func(collection string) error { return fetchMetadata(ctx, client, collection) })
	if err == nil {
		b.record(metadataList(n), f.contender, time.Since(began).Seconds())
	}
	return err
}

func fetchMetadata(ctx context.Context, client *http.Client, target string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, target, nil)
	if err != nil {
		return err
	}
	req.Header.Set("Accept", "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json")
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("reading %s: %s", target, resp.Status)
	}
	_, err = io.Copy(io.Discard, resp.Body)
	return err
}
