// Package drill runs two replicas of any operator through failovers, and has the
// record of their requests judged. It is the body of the command stepdown-drill.
package drill

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/manifest"
	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/report"
)

// Options say what to drill, and where.
type Options struct {
	// Path is the operator's executable. Args may have the placeholders of a replica's.
	Path string
	Args []string
	// Kubeconfig names the cluster. If it is empty, Run starts a control plane.
	Kubeconfig string
	// Apply is installed before the first drill.
	Apply []manifest.Object
	// Churn, if there is one, is applied again and again during each drill.
	Churn  *manifest.Template
	Drills []Drill
	// Progress is told of each step as it happens.
	Progress io.Writer
}

// Run runs the drills one after the other, each with new replicas. It returns an
// error if one could not be set up, together with the results so far. When it
// returns, all that it started has ended.
func Run(ctx context.Context, opts Options) (found report.Report, err error) {
	c, err := connect(ctx, opts)
	if err != nil {
		return found, err
	}
	defer c.close(ctx)
	if err := c.install(ctx, opts.Apply); err != nil {
		return found, err
	}

	churn := &churner{template: opts.Churn, applier: c.applier}
	for i, d := range opts.Drills {
		fmt.Fprintf(opts.Progress, "[%d/%d] %s: %s\n", i+1, len(opts.Drills), d.Name, d.Description)
		r := &round{opts: opts, cluster: c, churn: churn, began: time.Now()}
		record, err := r.play(ctx, d)
		if err != nil {
			return found, err
		}
		if len(found.Leases) == 0 || found.Leases[0].RenewedEvery == nil {
			found.Leases = judge.Leases(record.Requests)
		}
		result := judge.Judge(record)
		found.Drills = append(found.Drills, result)
		r.say("judged %s: %s", plain.Count(result.Writes, "write"), result.Verdict)
	}
	return found, nil
}
