package drill

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/stepdown/stepdown/internal/drill/manifest"
	"github.com/stepdown/stepdown/internal/sleep"
)

// churnPeriod leaves room for four writes per change within the 20 requests a
// second to which many operators limit themselves.
const churnPeriod = 200 * time.Millisecond

// A churner applies a template again and again. Without a template it does nothing.
type churner struct {
	template *manifest.Template
	applier  *manifest.Applier
	n        int
	// failure is the last error in the background. Read it only after stop.
	failure error

	cancel  context.CancelFunc
	running sync.WaitGroup
}

// begin applies the template twice, which shows that the server accepts both the
// object and a change to it, and then starts.
func (c *churner) begin(ctx context.Context) error {
	if c.template == nil {
		return nil
	}
	c.failure = nil
	for range 2 {
		if err := c.applyNext(ctx); err != nil && strings.Contains(err.Error(), "expected string") {
			return fmt.Errorf(`%w. Where a field takes a string, write "{n}" in quotes`, err)
		} else if err != nil {
			return err
		}
	}
	c.start(ctx)
	return nil
}

func (c *churner) start(ctx context.Context) {
	if c.template == nil {
		return
	}
	ctx, c.cancel = context.WithCancel(ctx)
	c.running.Go(func() {
		for sleep.For(ctx, churnPeriod); ctx.Err() == nil; sleep.For(ctx, churnPeriod) {
			if err := c.applyNext(ctx); err != nil && ctx.Err() == nil {
				c.failure = err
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
	c.n++
	objects, err := c.template.Objects(c.n)
	if err != nil {
		return err
	}
	for _, object := range manifest.InOrder(objects) {
		if err := c.applier.Apply(ctx, object); err != nil {
			return err
		}
	}
	return nil
}
