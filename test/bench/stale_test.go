package main

import (
	"slices"
	"strconv"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

func claim(at int64, client string) proxy.Request {
	lease := &coordinationv1.Lease{Spec: coordinationv1.LeaseSpec{HolderIdentity: &client}}
	return proxy.Request{Client: client, Resource: "leases", Answered: time.Unix(at, 0), Stored: proxy.Body{Lease: lease}}
}

func mirrored(at int64, client string, version, status int) proxy.Request {
	sent := &corev1.ConfigMap{Data: map[string]string{harness.VersionKey: strconv.Itoa(version)}}
	return proxy.Request{Client: client, Resource: "configmaps", Reached: time.Unix(at, 0), Status: status, Sent: proxy.Body{ConfigMap: sent}}
}

func TestFindStale(t *testing.T) {
	for name, tc := range map[string]struct {
		then []proxy.Request
		want []int64
	}{
		"no change of holder":     {[]proxy.Request{claim(3, "old"), mirrored(4, "old", 6, 200)}, nil},
		"a clean handover":        {[]proxy.Request{claim(3, "new"), mirrored(4, "new", 6, 200)}, nil},
		"the old leader goes on":  {[]proxy.Request{claim(3, "new"), mirrored(4, "old", 7, 200), mirrored(5, "new", 6, 409), mirrored(6, "old", 8, 409)}, []int64{4, 6}},
		"a write lands late":      {[]proxy.Request{mirrored(9, "old", 6, 200), claim(3, "new")}, []int64{9}},
		"the successor is behind": {[]proxy.Request{claim(3, "new"), mirrored(4, "new", 4, 409), mirrored(5, "new", 5, 200)}, []int64{4}},
	} {
		writes := append([]proxy.Request{claim(1, "old"), mirrored(2, "old", 5, 200)}, tc.then...)
		stale, _ := findStale(writes, "old", proxy.Resource("configmaps"))
		var got []int64
		for _, w := range stale {
			got = append(got, w.Reached.Unix())
		}
		if !slices.Equal(got, tc.want) {
			t.Errorf("%s: the stale writes are those at %v, want %v", name, got, tc.want)
		}
	}
}
