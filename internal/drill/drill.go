// Package drill runs two replicas of any operator through failovers, and has the
// record of their requests judged. It is the body of the command stepdown-drill.
package drill

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/manifest"
	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/report"
)

// Options say what to drill, and where.
type Options struct {
	// Path is the operator's executable. Env is added to its environment. In Args and Env, {name}
	// becomes the replica's name, {kubeconfig} the path of its kubeconfig, each {port} a free port,
	// and {file:PATH} the path of a copy of that file in which the same has been done.
	Path      string
	Args, Env []string
	// Logs, if set, is a directory in which to keep the replicas' output.
	Logs string
	// Kubeconfig names the cluster. If it is empty, Run starts a control plane.
	Kubeconfig string
	// Apply is installed before the first drill.
	Apply []manifest.Object
	// Churn, if there is one, is applied once in each ChurnPeriod during each drill.
	Churn       *manifest.Template
	ChurnPeriod time.Duration
	Drills      []Drill
	// Progress is told of each step as it happens.
	Progress io.Writer
}

// Run runs the drills one after the other, each with new replicas. It returns an
// error if one could not be set up, together with the results so far. When it
// returns, all that it started has ended.
func Run(ctx context.Context, opts Options) (found report.Report, err error) {
	for _, d := range All {
		found.NotRun = append(found.NotRun, d.Name)
	}
	c, err := connect(ctx, opts)
	if err != nil {
		return found, err
	}
	defer c.close(ctx)
	if found.LeftOut, err = c.install(ctx, opts.Apply); err != nil {
		return found, err
	}

	churn := newChurner(opts, c)
	for i, d := range opts.Drills {
		fmt.Fprintf(opts.Progress, "[%d/%d] %s: %s\n", i+1, len(opts.Drills), d.Name, d.Description)
		r := &round{opts: opts, drill: d, cluster: c, churn: churn, began: time.Now()}
		record, err := r.play(ctx)
		if err != nil {
			return found, err
		}
		if len(found.Leases) == 0 || found.Leases[0].RenewedEvery == nil {
			found.Leases = judge.Leases(record.Requests)
		}
		result := judge.Judge(record)
		found.Drills = append(found.Drills, result)
		found.NotRun = slices.DeleteFunc(found.NotRun, func(name string) bool { return name == d.Name })
		r.say("judged %s: %s", plain.Count(result.Writes, "write"), result.Verdict)
	}
	return found, nil
}
