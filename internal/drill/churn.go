package drill

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/manifest"
	"github.com/stepdown/stepdown/internal/sleep"
)

// distinctive is where the counter starts if it is only ever text. The judge can then
// recognize it in the operator's writes: no date, port or version is likely to be in this range.
const distinctive = 61000

// A churner applies a template again and again. Without a template it does nothing.
type churner struct {
	template *manifest.Template
	period   time.Duration
	cluster  *cluster
	// versions has the last resource version of each object that the counter changes.
	versions map[manifest.Place]string

	cancel  context.CancelFunc
	running sync.WaitGroup

	mu   sync.Mutex
	done judge.Churn
}

func newChurner(opts Options, c *cluster) *churner {
	churn := &churner{template: opts.Churn, period: opts.ChurnPeriod, cluster: c, versions: map[manifest.Place]string{}}
	if opts.Churn != nil && !opts.Churn.Numeric {
		churn.done.Distinctive, churn.done.Counter = distinctive, distinctive
	}
	return churn
}

// record returns what has been applied so far.
func (c *churner) record() judge.Churn {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.done
}

func (c *churner) note(change func(*judge.Churn)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.done)
}

// prime applies the template twice, which shows that the server accepts both the
// object and a change to it.
func (c *churner) prime(ctx context.Context) error {
	c.note(func(done *judge.Churn) { done.Failure = nil })
	c.cluster.applier.ExpectNewKinds() // The operator may install its own CRD.
	for range 2 {
		if err := c.applyNext(ctx); err != nil && c.template.Numeric && strings.Contains(err.Error(), "string") {
			return fmt.Errorf(`%w. Where a field takes a string, write "{n}" in quotes`, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (c *churner) start(ctx context.Context) {
	if c.template == nil {
		return
	}
	ctx, c.cancel = context.WithCancel(ctx)
	c.running.Go(func() {
		for sleep.For(ctx, c.period) {
			if err := c.applyNext(ctx); err != nil && ctx.Err() == nil {
				c.note(func(done *judge.Churn) { done.Failure = err })
			}
		}
	})
}

func (c *churner) stop() {
	if c.cancel != nil {
		c.cancel()
		c.running.Wait()
	}
}

func (c *churner) applyNext(ctx context.Context) error {
	c.note(func(done *judge.Churn) { done.Counter++ })
	objects, err := c.template.Objects(c.record().Counter)
	if err != nil {
		return err
	}
	changed := false
	for _, o := range manifest.InOrder(objects) {
		stored, err := c.cluster.apply(ctx, o)
		if err != nil {
			return err
		}
		if !c.template.Varies[slices.Index(objects, o)] {
			continue
		}
		changed = changed || c.versions[stored.Place] != stored.GetResourceVersion()
		c.versions[stored.Place] = stored.GetResourceVersion()
		churned := judge.Churned{Resource: stored.Place.GroupResource, Name: stored.Place.NamespacedName, UID: stored.GetUID()}
		if !slices.Contains(c.record().Objects, churned) {
			c.note(func(done *judge.Churn) { done.Objects = append(done.Objects, churned) })
		}
	}
	if !changed {
		return fmt.Errorf("%s: the server ignores the field that has {n}, as it does a status: put {n} in a field that the operator acts on", c.template.File)
	}
	return nil
}
