package lease

import (
	"context"
	"errors"
	"net/http"
	"path"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/pacing"
	"github.com/stepdown/stepdown/lease/internal/store"
	"github.com/stepdown/stepdown/lifecycle"
)

// answers are keyed by the last element of a path. Anything else is forbidden.
type answers map[string]string

const stall = "stall"

func (a answers) RoundTrip(req *http.Request) (*http.Response, error) {
	switch body := a[path.Base(req.URL.Path)]; body {
	case "":
		return respond(http.StatusForbidden, ""), nil
	case stall:
		<-req.Context().Done()
		return nil, req.Context().Err()
	default:
		return respond(http.StatusOK, body), nil
	}
}

func (a answers) inspect(ctx context.Context, opts Options) (pacing.Timings, error) {
	return inspectCluster(ctx, store.NewCluster(&rest.Config{Host: nowhere, Transport: a}, store.Config{}), opts)
}

func TestAutoProfile(t *testing.T) {
	const openShift = `{"groups":[{"name":"apps"},{"name":"config.openshift.io"}]}`
	topology := func(name string) string { return `{"status":{"controlPlaneTopology":"` + name + `"}}` }
	for reason, c := range map[string]struct {
		answers
		profile Profile
		guessed bool
		takes   time.Duration
	}{
		"does not serve":              {answers{"apis": `{"groups":[{"name":"apps"}]}`}, Kubernetes, false, 0},
		"SingleReplica":               {answers{"apis": openShift, "cluster": topology("SingleReplica")}, SingleNode, false, 0},
		"External":                    {answers{"apis": openShift, "cluster": topology("External"), "nodes": `{"items":[{}]}`}, OpenShift, false, 0},
		"has one node":                {answers{"apis": openShift, "nodes": `{"items":[{}]}`}, SingleNode, false, 0},
		"count is not one":            {answers{"apis": openShift, "nodes": `{"items":[{},{}]}`}, OpenShift, false, 0},
		"nor the nodes":               {answers{"apis": openShift}, OpenShift, true, 0},
		"discovery could not be read": {answers{}, OpenShift, true, 5 * detectPause},
	} {
		t.Run(reason, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var log check.Log
				began := time.Now()
				got, err := c.inspect(log.Into(t.Context()), Options{})
				check.NoError(t, err)
				check.Equal(t, "timings", got, Options{}.timings(c.profile))
				check.Equal(t, "time", time.Since(began), c.takes)
				check.Equal(t, "warned", len(log.Matching("Warning")) > 0, c.guessed)
				log.WantOnce(t, reason)
			})
		})
	}
}

func TestExplicitTimingsWin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log check.Log
		ctx, began := log.Into(t.Context()), time.Now()
		got, err := answers{"apis": stall}.inspect(ctx, Options{LeaseDuration: 5500 * time.Millisecond, RenewDeadline: 4 * time.Second, RetryPeriod: time.Second})
		check.NoError(t, err)
		check.Equal(t, "timings", got, newTimings(5500*time.Millisecond, 4*time.Second, time.Second))
		check.Equal(t, "time", time.Since(began), 0)
		log.WantOnce(t, `"clockSkewMargin"="1.5s" "apiDowntimeTolerated"="2.5s" "worstTakeoverAfterCrash"="6s"`)

		kubernetes := answers{"apis": "{}"}
		got, err = kubernetes.inspect(ctx, Options{RetryPeriod: time.Second})
		check.NoError(t, err)
		check.Equal(t, "timings", got, newTimings(15*time.Second, 10*time.Second, time.Second))

		_, err = kubernetes.inspect(ctx, Options{RenewDeadline: time.Minute})
		check.Error(t, err, "with the kubernetes profile")
		check.Equal(t, "is a usage error", errors.Is(err, lifecycle.ErrUsage), true)
	})
}

func TestStopDuringDetectionIsNoGuess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log check.Log
		ctx, cancel := context.WithCancel(log.Into(t.Context()))
		time.AfterFunc(time.Second, cancel)
		_, err := answers{"apis": stall}.inspect(ctx, Options{})
		check.Equal(t, "is a cancellation", errors.Is(err, context.Canceled), true)
		check.Equal(t, "warnings", len(log.Matching("Warning")), 0)
	})
}

// A lateServer fails every request until it is up.
type lateServer struct {
	answers
	up   time.Time
	fail func(*http.Request) (*http.Response, error)
}

func (s lateServer) RoundTrip(req *http.Request) (*http.Response, error) {
	if time.Now().Before(s.up) {
		return s.fail(req)
	}
	return s.answers.RoundTrip(req)
}

func TestAnOutageAtTheStartDoesNotChooseTheProfile(t *testing.T) {
	for name, fail := range map[string]func(*http.Request) (*http.Response, error){
		"refused":          func(*http.Request) (*http.Response, error) { return nil, syscall.ECONNREFUSED },
		"unavailable":      func(*http.Request) (*http.Response, error) { return respond(http.StatusServiceUnavailable, ""), nil },
		"a sidecar's page": func(*http.Request) (*http.Response, error) { return respond(http.StatusOK, "<html>"), nil },
		"stalled":          answers{"apis": stall}.RoundTrip,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := lateServer{answers{"apis": "{}"}, time.Now().Add(time.Minute), fail}
				cluster := store.NewCluster(&rest.Config{Host: nowhere, Transport: server}, store.Config{})
				got, err := inspectCluster(new(check.Log).Into(t.Context()), cluster, Options{})
				check.NoError(t, err)
				check.Equal(t, "timings", got, Options{}.timings(Kubernetes))
			})
		})
	}
}
