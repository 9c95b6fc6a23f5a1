package lease

import (
	"context"
	"encoding/json"
	"fmt"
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

	// detectTimeout limits each of the three reads that Auto may need.
	detectTimeout = 5 * time.Second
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

// detectProfile always picks a profile. An error means that it had to guess.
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

// getJSON retries a GET until it succeeds, is forbidden, finds nothing or times out.
func getJSON[T any](ctx context.Context, request *rest.Request) (answer T, err error) {
	ctx, cancel := context.WithTimeout(ctx, detectTimeout)
	defer cancel()
	request.SetHeader("Accept", "application/json")
	for {
		result := request.Do(ctx)
		if err = result.Error(); err == nil {
			body, _ := result.Raw()
			err = json.Unmarshal(body, &answer)
			return answer, err
		}
		if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || !sleep.For(ctx, detectTimeout/20) {
			return answer, err
		}
	}
}
