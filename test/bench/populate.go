package main

import (
	"context"
	"fmt"

	"github.com/stepdown/stepdown/test/harness"
)

// populate adds sources until there are that many, and shows its progress.
func (b *bench) populate(ctx context.Context, d *harness.Deployment, have, want int) error {
	const step = 10_000
	for ; have < want; have += step {
		b.progress(fmt.Sprintf("Creating objects: %s of %s", number(float64(have)), number(float64(want))))
		if err := d.Populate(ctx, min(step, want-have)); err != nil {
			return err
		}
	}
	return nil
}
