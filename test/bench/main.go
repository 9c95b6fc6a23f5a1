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
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/process"
	"github.com/stepdown/stepdown/test/harness"
)

// chartFile is drawn from the section growth.
const chartFile = "docs/handover.svg"

// A bench is one run.
type bench struct {
	plan
	results
	cp    *controlplane.ControlPlane
	began time.Time

	withRelease, save bool
}

func main() {
	b := &bench{plan: fullPlan, began: time.Now()}
	quick := flag.Bool("quick", false, "Take few samples, and leave out the slowest faults.")
	only := flag.String("sections", "", "Run only these, separated by commas: "+sectionNames()+".")
	faults := flag.String("faults", "", "In the sections parity and informers, run only the faults that match this `regexp`.")
	flag.BoolVar(&b.withRelease, "release", false, "In the section handover, also measure commit "+string(harness.LastRelease)+". That needs the repository's history.")
	flag.BoolVar(&b.save, "save", false, "Replace these sections' results in "+pageFile+", "+resultsFile+" and "+chartFile+".")
	flag.Parse()
	chosen, err := choose(*only)
	onlyFaults, faultsErr := parseFaults(*faults)
	if err := errors.Join(err, faultsErr, b.checkUsage(*quick)); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(2)
	}

	if *quick {
		b.plan = quickPlan
	}
	b.onlyFaults = onlyFaults
	klog.SetLogger(logr.Discard())
	process.Main("bench", func(ctx context.Context) error { return b.run(ctx, chosen) })
}

func (b *bench) checkUsage(quick bool) error {
	info, ok := debug.ReadBuildInfo()
	race := ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
	_, noPage := os.Stat(pageFile)
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("%q is not a flag: name sections with -sections", flag.Arg(0))
	case race && (b.save || !quick):
		return errors.New("the race detector would slow the proxies and every replica: build without -race, or only try the benchmark out with -quick")
	case b.save && noPage != nil:
		return fmt.Errorf("-save must run in the root of the checkout: %w", noPage)
	}
	return nil
}

func (b *bench) run(ctx context.Context, chosen []section) (err error) {
	for _, c := range contenders {
		b.progress("Building " + string(c.program))
		if _, err := c.program.Build(ctx); err != nil {
			return err
		}
	}
	if b.withRelease {
		b.progress("Building the last release")
		if b.released, err = lastRelease(ctx); err != nil {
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

	machine := describeMachine(server.GitVersion)
	fmt.Print("# Benchmark\n\n", machine)
	if b.save {
		if err := save(".", machineBlock, machine, machine); err != nil {
			return err
		}
	}
	var files sync.Mutex // The sections that only wait can end together.
	err = b.measure(ctx, chosen, func(s section, took timing) error {
		files.Lock()
		defer files.Unlock()
		err := b.report(s, took, ctx.Err() == nil)
		if s.name == growthSection.name && b.save && ctx.Err() == nil {
			err = errors.Join(err, b.drawGrowth(chartFile))
		}
		return err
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
