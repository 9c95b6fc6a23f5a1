package leaderroute

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"
)

// A problem is an error with a reason for the metric.
type problem struct {
	reason string
	error
}

// problems reports what is wrong with one route, once for as long as the reason stays the same.
type problems struct {
	*prometheus.GaugeVec
	service string

	mu sync.Mutex
	// reason is empty while all is well.
	reason string
}

func newProblems(service string) *problems {
	return &problems{service: service, GaugeVec: prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "stepdown_route_problems", ConstLabels: prometheus.Labels{"route": service},
		Help: "1 while this replica cannot keep a Service's route to the leader right, by the reason.",
	}, []string{"reason"})}
}

// note takes the outcome of an attempt, and returns it.
func (p *problems) note(ctx context.Context, err error) error {
	found, known := errors.AsType[problem](err)
	switch {
	case err == nil || known:
	case errors.Is(ctx.Err(), context.Canceled):
		return err // It was stopped, which says nothing about the route.
	case apierrors.IsForbidden(err):
		found = problem{"Forbidden", fmt.Errorf("%w: the route needs list and patch on Pods, and get on its Service", err)}
	default:
		found = problem{"RequestFailed", err}
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if found.reason != p.reason {
		p.DeleteLabelValues(p.reason)
		if p.reason = found.reason; err != nil {
			p.WithLabelValues(p.reason).Set(1)
			klog.FromContext(ctx).Error(found.error, "Cannot route the Service to the leader", "service", p.service, "reason", p.reason)
		}
	}
	return err
}
