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
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	openShiftGroup = "config.openshift.io"

	// questionTimeout bounds each of the three questions that Auto may ask.
	questionTimeout = 5 * time.Second
)

// chooseTimings settles the timings, and logs what they buy.
func chooseTimings(ctx context.Context, opts Options, api rest.Interface) (timings, error) {
	profile, reason := opts.Profile, "configured"
	switch {
	case opts.LeaseDuration != 0 && opts.RenewDeadline != 0 && opts.RetryPeriod != 0:
		profile, reason = "none", "all three timings are explicit"
	case profile == "" || profile == Auto:
		var err error
		profile, reason, err = detectProfile(ctx, api)
		if ctx.Err() != nil {
			return timings{}, fmt.Errorf("asking what kind of cluster this is: %w", context.Cause(ctx))
		}
		if err != nil {
			klog.FromContext(ctx).Info("Warning: cannot tell what kind of cluster this is; set the profile to choose", "assuming", profile, "err", clipError(err))
		}
	}

	t := opts.timings(profile)
	if err := t.validate(); err != nil {
		return timings{}, fmt.Errorf("%w: with the %s profile (%s), %w", lifecycle.ErrUsage, profile, reason, err)
	}
	klog.FromContext(ctx).Info("Election timings", "profile", profile, "reason", reason,
		"leaseDuration", t.duration, "renewDeadline", t.renewDeadline, "retryPeriod", t.retry,
		"clockSkewMargin", t.margin(), "apiDowntimeTolerated", t.tolerated(), "worstTakeoverAfterCrash", t.recorded())
	return t, nil
}

// detectProfile always picks a profile. An error means that it had to guess.
func detectProfile(ctx context.Context, api rest.Interface) (_ Profile, reason string, _ error) {
	// Authorization comes before routing, so a missing group can answer 403.
	// Only discovery tells absent from forbidden.
	groups, err := ask[metav1.APIGroupList](ctx, api.Get().AbsPath("/apis"))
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
	infra, err := ask[infrastructure](ctx, api.Get().AbsPath("/apis", openShiftGroup, "v1/infrastructures/cluster"))
	if err == nil {
		topology := infra.Status.ControlPlaneTopology
		reason = fmt.Sprintf("the control plane topology is %q", clip(topology))
		if topology == "SingleReplica" {
			return SingleNode, reason, nil
		}
		return OpenShift, reason, nil
	}

	nodes, nodesErr := ask[metav1.PartialObjectMetadataList](ctx, api.Get().AbsPath("/api/v1/nodes").Param("limit", "2"))
	switch {
	case nodesErr != nil:
		return OpenShift, "neither the Infrastructure object nor the nodes could be read", fmt.Errorf("%w; %w", err, nodesErr)
	case len(nodes.Items) == 1:
		return SingleNode, "the Infrastructure object could not be read, and the cluster has one node", nil
	}
	return OpenShift, "the Infrastructure object could not be read, and the node count is not one", nil
}

// ask repeats a GET until the answer is definite or its time is up.
func ask[T any](ctx context.Context, request *rest.Request) (answer T, err error) {
	ctx, cancel := context.WithTimeout(ctx, questionTimeout)
	defer cancel()
	request.SetHeader("Accept", "application/json")
	for {
		result := request.Do(ctx)
		if err = result.Error(); err == nil {
			body, _ := result.Raw()
			err = json.Unmarshal(body, &answer)
			return answer, err
		}
		if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || !sleep.For(ctx, questionTimeout/20) {
			return answer, err
		}
	}
}
