// Command bench measures stepdown beside client-go's elector and
// controller-runtime's manager. All do the same mirror job, as real processes on
// one real control plane. Progress goes to standard error, and the results, in
// Markdown, to standard output. Each section's results are printed when it ends.
//
// The exit code is 1 if a measurement could not be made.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/process"
	"github.com/stepdown/stepdown/test/harness"
)

// A bench is one run.
type bench struct {
	plan
	results
	cp    *controlplane.ControlPlane
	began time.Time
}

func main() {
	quick := flag.Bool("quick", false, "Take few samples, and leave out the slowest faults.")
	only := flag.String("sections", "", "Run only these, separated by commas: "+sectionNames()+".")
	chartFile := flag.String("chart", "", "Draw handover against cached objects in this SVG `file`.")
	faults := flag.String("faults", "", "In the sections parity and informers, run only the faults that match this `regexp`.")
	baseline := flag.String("baseline", "", "Also measure the demo operator of the checkout in this `directory`.")
	flag.Parse()
	chosen, err := choose(*only)
	onlyFaults, faultsErr := parseFaults(*faults)
	if *baseline != "" {
		err = errors.Join(err, addBaseline(*baseline))
	}
	if err := errors.Join(err, faultsErr, checkUsage(chosen, *chartFile)); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(2)
	}

	b := &bench{plan: fullPlan, began: time.Now()}
	if *quick {
		b.plan = quickPlan
	}
	b.onlyFaults = onlyFaults
	klog.SetLogger(logr.Discard())
	process.Main("bench", func(ctx context.Context) error { return b.run(ctx, chosen, *chartFile) })
}

func checkUsage(chosen []section, chartFile string) error {
	info, ok := debug.ReadBuildInfo()
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("%q is not a flag: name sections with -sections", flag.Arg(0))
	case chartFile != "" && !slices.ContainsFunc(chosen, func(s section) bool { return s.name == growthSection.name }):
		return errors.New("the chart is of the section growth: add it to -sections")
	case chartFile != "" && len(contenders) > len(styles):
		return errors.New("the chart has no line for a baseline: leave out -chart or -baseline")
	case ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}):
		return errors.New("the race detector would slow the proxies and every replica: build without -race")
	}
	if _, err := os.Stat(filepath.Dir(chartFile)); err != nil {
		return fmt.Errorf("the chart could not be saved: %w", err)
	}
	return nil
}

func (b *bench) run(ctx context.Context, chosen []section, chartFile string) (err error) {
	for _, c := range contenders {
		b.progress("Building " + string(c.program))
		if _, err := c.program.Build(ctx); err != nil {
			return err
		}
	}
	b.progress("Starting etcd and kube-apiserver on loopback")
	if b.cp, err = harness.StartControlPlane(ctx, controlplane.Options{}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.cp.Stop()) }()
	server, err := b.cp.Client().Discovery().ServerVersion()
	if err != nil {
		return err
	}

	printHeading(os.Stdout, server.GitVersion)
	err = b.measure(ctx, chosen, func(s section, took timing) error {
		b.printSection(os.Stdout, s, took)
		if s.name == growthSection.name && chartFile != "" && ctx.Err() == nil {
			return b.drawGrowth(chartFile)
		}
		return nil
	})
	fmt.Printf("\nThe whole run took %v.\n", time.Since(b.began).Round(time.Second))
	return err
}

func (b *bench) progress(what string) {
	elapsed := int(time.Since(b.began).Seconds())
	fmt.Fprintf(os.Stderr, "[%2d:%02d] %s\n", elapsed/60, elapsed%60, what)
}

// record keeps one value, and shows it as progress.
func (b *bench) record(m measure, c contender, value float64) {
	b.add(m, c, value)
	b.progress(fmt.Sprintf("%s: %s: %s", m, c.name, m.unit.format(value)))
}
