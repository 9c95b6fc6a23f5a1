package leaderroute

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/internal/pod"
	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

// patience is how long the route may hold up a start, a new term or a release.
const patience = 3 * time.Second

// Add makes the Service of this name, in the Pod's namespace, reach only the leader. Its
// selector must include the label "route.stepdown/<service>" with the value "leader".
// Call Add before op runs, once for each Service.
func Add(op *stepdown.Operator, service string) error {
	if faults := validation.IsDNS1123Label(service); len(faults) > 0 {
		return fmt.Errorf("%w: %q is not the name of a Service: %s", lifecycle.ErrUsage, service, faults[0])
	}
	namespace := cmp.Or(pod.Namespace(), op.Namespace)
	guarded, guardedErr := newClient(op.Config)
	unguarded, unguardedErr := newClient(op.UnguardedConfig)
	r := newRoute(guarded, unguarded, namespace, service, os.Getenv("POD_NAME"))
	if err := cmp.Or(guardedErr, unguardedErr, op.Metrics.Register(r.problems)); err != nil {
		return fmt.Errorf("adding the route to the Service %s: %w", service, err)
	}
	r.register(op.Runner)
	return nil
}

// newClient has a rate limit of its own, so that the route never queues behind the work.
func newClient(cfg *rest.Config) (corev1client.CoreV1Interface, error) {
	cfg = rest.CopyConfig(cfg)
	cfg.RateLimiter = nil
	return corev1client.NewForConfig(cfg)
}

// A route keeps the label on the leader's Pod, and off all others.
//
// Only putting the label on has to be a leader's write. Taking it off cannot send traffic to
// the wrong replica, however late it lands: at worst the leader's next check puts it back.
// So that can happen without the guard, before a term opens and after one is lost.
type route struct {
	guarded, unguarded label
	problems           *problems

	// settled is false while this Pod may have the label although it does not lead.
	// That is so at the start, since a container that crashed here may have been the leader.
	settled atomic.Bool
	// unsettled wakes Run.
	unsettled chan struct{}
}

func newRoute(guarded, unguarded corev1client.CoreV1Interface, namespace, service, podName string) *route {
	return &route{
		guarded: label{guarded, namespace, service, podName}, unguarded: label{unguarded, namespace, service, podName},
		problems: newProblems(service), unsettled: make(chan struct{}, 1),
	}
}

// register makes the route a cache too, because that is the role whose work comes before
// readiness, and again between a win and the first write.
func (r *route) register(runner *lifecycle.Runner) {
	runner.Cache("route-"+r.guarded.service+"-cleanup", r)
	runner.Lead("route-"+r.guarded.service, r.lead)
}

// Run takes a left-over label off this Pod: before it first becomes ready, and whenever it
// goes on as a standby without having closed the route.
func (r *route) Run(ctx context.Context, report func(error)) error {
	_ = briefly(ctx, r.settle) // The loop tries again.
	report(nil)
	for ctx.Err() == nil {
		_ = retry.Until(ctx, func() error { return r.settle(ctx) }) // It fails only when ctx ends.
		select {
		case <-r.unsettled:
		case <-ctx.Done():
		}
	}
	return nil
}

// settle looks before it writes, so that an ordinary standby writes nothing.
func (r *route) settle(ctx context.Context) error {
	if r.settled.Load() {
		return nil
	}
	_, err := r.unguarded.strip(ctx, func(pod string) bool { return pod == r.unguarded.pod })
	if err == nil {
		r.settled.Store(true)
	}
	return r.problems.note(ctx, err)
}

// CatchUp removes what a dead leader has left, from this Pod too, since leader init is still
// to come. If it cannot, the term begins all the same, and lead tries again and reports why.
func (r *route) CatchUp(ctx context.Context) error {
	_ = briefly(ctx, func(ctx context.Context) error {
		_, err := r.unguarded.strip(ctx, func(string) bool { return true })
		return err
	})
	return nil
}

// lead keeps the route open for one term, and then closes it.
func (r *route) lead(ctx context.Context) error {
	r.settled.Store(true)
	for ctx.Err() == nil {
		_ = retry.Until(ctx, func() error { return r.problems.note(ctx, r.guarded.claim(ctx)) })
		sleep.For(ctx, retry.LongestPause) // Somebody may change the labels or the Service.
	}

	// If the Lease was lost, Finishing has ended, and this loop must return at once. If
	// the request hangs, the release must not wait for long. Either way Run takes over.
	closing := func(ctx context.Context) error { return r.problems.note(ctx, r.guarded.remove(ctx, r.guarded.pod)) }
	if briefly(lifecycle.Finishing(ctx), closing) != nil {
		r.settled.Store(false)
		select {
		case r.unsettled <- struct{}{}:
		default:
		}
	}
	return nil
}

func briefly(ctx context.Context, attempt func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return attempt(ctx)
}
