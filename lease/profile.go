package lease

import (
	"context"
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/pacing"
	"github.com/stepdown/stepdown/lease/internal/store"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	openShiftGroup = "config.openshift.io"

	// detectTimeout limits each attempt at one of the three reads that Auto may need, and
	// detectPause is the time between two attempts.
	detectTimeout = 5 * time.Second
	detectPause   = time.Second
)

// inspectCluster finds out what the election needs to know before it can start:
// the timings, and for a leader-for-life lock this process's Pod.
func inspectCluster(ctx context.Context, cluster *store.Cluster, opts Options) (pacing.Timings, error) {
	ctx, disconnect := context.WithCancel(ctx)
	defer disconnect()
	core, err := cluster.CoreClient(ctx)
	if err != nil {
		return pacing.Timings{}, err
	}
	t, err := chooseTimings(ctx, opts, core.RESTClient())
	if err == nil && opts.LegacyStyle == ForLife {
		err = cluster.UseForLifeLock(ctx, t)
	}
	return t, err
}

// chooseTimings picks the timings, and logs them with the faults that they tolerate.
func chooseTimings(ctx context.Context, opts Options, api rest.Interface) (pacing.Timings, error) {
	profile, reason := opts.Profile, "configured"
	switch {
	case opts.LeaseDuration != 0 && opts.RenewDeadline != 0 && opts.RetryPeriod != 0:
		profile, reason = "none", "all three timings are explicit"
	case profile == "" || profile == Auto:
		var err error
		profile, reason, err = detectProfile(ctx, api)
		if ctx.Err() != nil {
			return pacing.Timings{}, fmt.Errorf("detecting the timing profile: %w", context.Cause(ctx))
		}
		if err != nil {
			klog.FromContext(ctx).Info("Warning: cannot tell what kind of cluster this is; set the profile to choose", "assuming", profile, "err", clip.Error(err))
		}
	}

	t := opts.timings(profile)
	if err := checkTimings(t); err != nil {
		return pacing.Timings{}, fmt.Errorf("%w: with the %s profile (%s), %w", lifecycle.ErrUsage, profile, reason, err)
	}
	klog.FromContext(ctx).Info("Election timings", "profile", profile, "reason", reason,
		"leaseDuration", t.LeaseDuration, "renewDeadline", t.RenewDeadline, "retryPeriod", t.RetryPeriod,
		"clockSkewMargin", t.Margin(), "apiDowntimeTolerated", t.ToleratedOutage(), "worstTakeoverAfterCrash", t.RecordedDuration())
	return t, nil
}

// detectProfile always picks a profile. An error means that the server would not tell, so
// that it had to guess.
func detectProfile(ctx context.Context, api rest.Interface) (_ Profile, reason string, _ error) {
	// The server authorizes a request before it routes it, so a request to a missing
	// group can get a 403. Only discovery can tell missing from forbidden.
	groups, err := getJSON[metav1.APIGroupList](ctx, api.Get().AbsPath("/apis"))
	if err != nil {
		return OpenShift, "discovery could not be read", err
	}
	if !slices.ContainsFunc(groups.Groups, func(g metav1.APIGroup) bool { return g.Name == openShiftGroup }) {
		return Kubernetes, "the cluster does not serve " + openShiftGroup, nil
	}

	type infrastructure struct {
		Status struct {
			ControlPlaneTopology string `json:"controlPlaneTopology"`
		} `json:"status"`
	}
	infra, err := getJSON[infrastructure](ctx, api.Get().AbsPath("/apis", openShiftGroup, "v1/infrastructures/cluster"))
	if err == nil {
		topology := infra.Status.ControlPlaneTopology
		reason = fmt.Sprintf("the control plane topology is %q", clip.Name(topology))
		if topology == "SingleReplica" {
			return SingleNode, reason, nil
		}
		return OpenShift, reason, nil
	}

	nodes, nodesErr := getJSON[metav1.PartialObjectMetadataList](ctx, api.Get().AbsPath("/api/v1/nodes").Param("limit", "2"))
	switch {
	case nodesErr != nil:
		return OpenShift, "neither the Infrastructure object nor the nodes could be read", fmt.Errorf("%w; %w", err, nodesErr)
	case len(nodes.Items) == 1:
		return SingleNode, "the Infrastructure object could not be read, and the cluster has one node", nil
	}
	return OpenShift, "the Infrastructure object could not be read, and the node count is not one", nil
}

// getJSON retries a GET until the server answers it, which includes a refusal. The profile
// lasts for the life of the process, so an outage at the start must not choose it. The
// election could not begin without the server in any case.
func getJSON[T any](ctx context.Context, request *rest.Request) (answer T, err error) {
	request.SetHeader("Accept", "application/json")
	for attempt := 0; ; attempt++ {
		limited, cancel := context.WithTimeout(ctx, detectTimeout)
		result := request.Do(limited)
		cancel()
		if err = result.Error(); err == nil {
			body, _ := result.Raw()
			if err = json.Unmarshal(body, &answer); err == nil {
				return answer, nil
			}
		}
		// A server that has just started forbids everything for a moment. Everybody may
		// read the list of groups, so only there is a refusal worth a few more attempts.
		starting := attempt < 5 && path.Base(request.URL().Path) == "apis"
		if (apierrors.IsForbidden(err) || apierrors.IsNotFound(err)) && !starting || ctx.Err() != nil {
			return answer, err
		}
		if attempt%60 == 0 {
			klog.FromContext(ctx).Info("Waiting for the API server to say what kind of cluster this is", "err", clip.Error(err))
		}
		sleep.For(ctx, detectPause)
	}
}
