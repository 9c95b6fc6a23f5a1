package informers

import (
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/lifecycle"
)

// Only discovery decides whether a resource is served, because that also covers built-in
// and aggregated APIs. The watch of definitions only says when to ask.
const (
	// discoveryInterval is the longest time between two rounds of discovery, and
	// quickInterval the shortest.
	discoveryInterval = 10 * time.Second
	quickInterval     = 100 * time.Millisecond

	// Discovery lags behind a definition. So after one has changed, it is asked as often
	// as possible for quickPeriod, or until the two agree.
	quickPeriod = 5 * time.Second

	// removalGrace is how long a resource must be missing to count as removed, unless
	// the deletion of its definition was seen. An API server that is starting can deny
	// for a moment that a resource exists.
	removalGrace = 3 * time.Second
)

// WhileServed returns a condition that holds while the API server serves resource.
// Pass it to [lifecycle.Runner.Group].
//
// It asks the discovery API every ten seconds. With the right to watch
// CustomResourceDefinitions, it also asks as soon as the resource's changes. Without that
// right, and for an aggregated API, it takes up to ten seconds to notice a change, and three
// more for a removal. Only the server's answer that the resource does not exist counts as a
// removal. An error or an outage changes nothing.
//
// All conditions that are given the same cfg pointer share one watch and one request.
func WhileServed(cfg *rest.Config, resource schema.GroupVersionResource) lifecycle.Condition {
	return func(ctx context.Context, report func(error)) error {
		if cfg == nil || resource.Version == "" || resource.Resource == "" {
			return fmt.Errorf("cannot wait for the resource %q: pass a config, a version and the resource's plural name", resource)
		}
		c := &servedCondition{resource: resource, definition: resource.GroupResource().String(), report: report}
		if err := c.join(ctx, cfg); err != nil {
			return err
		}
		defer c.leave(cfg)
		<-ctx.Done()
		return nil
	}
}

// A servedCondition turns what its watcher learns into reports. The lock of watchers guards it.
type servedCondition struct {
	resource   schema.GroupVersionResource
	definition string
	report     func(error)

	holds        bool
	missingSince time.Time

	// changedAt is when the definition last changed, and deleted is whether that was its end.
	changedAt time.Time
	deleted   bool
}

// update takes an answer of discovery, and returns how soon the condition wants the next.
func (c *servedCondition) update(answer discovered) (within time.Duration) {
	served := answer.resources.Has(c.resource.Resource)
	if answer.err != nil || served {
		c.missingSince = time.Time{}
	} else if c.missingSince.IsZero() {
		c.missingSince = time.Now()
	}
	recentChange := time.Since(c.changedAt) < quickPeriod

	within = discoveryInterval
	switch {
	case answer.err != nil && c.holds:
		// An outage does not stop a group.
	case answer.err != nil:
		c.report(fmt.Errorf("cannot tell whether %s at version %s is served: %w", c.definition, c.resource.Version, answer.err))
	case served:
		c.holds = true
		c.report(nil)
	case c.holds && (!c.deleted || !recentChange) && time.Since(c.missingSince) < removalGrace:
		// Nothing but discovery says that it has gone, and not for long yet.
		within = removalGrace / 3
	default:
		c.holds = false
		c.report(fmt.Errorf("%s at version %s is not served", c.definition, c.resource.Version))
	}
	if recentChange && c.holds == c.deleted { // discovery has yet to agree with the definition
		return quickInterval
	}
	return within
}
