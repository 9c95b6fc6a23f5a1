package replica

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
)

// A Server is one of a replica's HTTP servers, as its "Listening" line names it.
type Server string

// The servers of a replica.
const (
	Metrics Server = "metrics"
	Probes  Server = "probes"
)

var client = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

// Get waits until the server listens, and fetches path from it over plain HTTP.
func (r *Replica) Get(ctx context.Context, server Server, path string) (status int, body string, err error) {
	line, err := r.WaitLog(ctx, "Listening", "server", string(server))
	if err != nil {
		return 0, "", err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+line.Fields["address"]+path, nil)
	if err != nil {
		return 0, "", err
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0, "", err
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	return resp.StatusCode, string(data), err
}

// Metric scrapes the replica and returns the sum of a metric's series. The name
// may carry the series' labels, written exactly as they are served.
func (r *Replica) Metric(ctx context.Context, name string) (float64, error) {
	status, page, err := r.Get(ctx, Metrics, "/metrics")
	if err != nil {
		return 0, err
	}
	sum, found := 0.0, false
	for line := range strings.Lines(page) {
		if !strings.HasPrefix(line, name+" ") && !strings.HasPrefix(line, name+"{") {
			continue
		}
		value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
		if err != nil {
			return 0, err
		}
		sum, found = sum+value, true
	}
	if !found {
		return 0, fmt.Errorf("%s serves no metric %s (status %d)", r.Name, name, status)
	}
	return sum, nil
}
