package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/stepdown/stepdown/test/harness"
	"github.com/stepdown/stepdown/test/parity"
)

const (
	// runsAtOnce is how many runs of parity faults may share the machine. They mostly wait.
	runsAtOnce = 6
	// runSpacing keeps them from starting their processes, and their faults, all at once.
	runSpacing = time.Second
)

// managers are the two sides of the parity suite.
var managers = []contender{adapter, stockManager}

func resumeTime(f parity.Fault) measure { return measure{"Work resumes", f.Name, seconds} }
func resumed(f parity.Fault) measure    { return measure{"Work resumes at all", f.Name, yesOrNo} }

var (
	paritySection = faultSectionOf("parity", "Time until work resumes", "Several runs share the machine. ", (*bench).tryFaultsTogether,
		slices.DeleteFunc(slices.Clone(parity.Faults), func(f parity.Fault) bool {
			return slices.ContainsFunc(parity.ThrottledHandovers, func(other parity.Fault) bool { return other.Name == f.Name })
		}))
	informerSection = faultSectionOf("informers", "Handover with many informers on a throttling server",
		"The mirror controller does not read those informers, so the adapter may start it while they still catch up. ",
		(*bench).tryFaultsInTurn, parity.ThrottledHandovers)
)

func faultSectionOf(name, title, note string, try func(*bench, context.Context, []parity.Fault) error, faults []parity.Fault) section {
	return section{
		name:  name,
		timed: func(b *bench, ctx context.Context) error { return try(b, ctx, b.chooseFaults(faults)) },
		tables: func(p plan) []table {
			return []table{{
				title,
				"One controller-runtime program on each manager. " + note + "From the fault, or from the end of an outage or a restore, to the answer to the next mirror write.",
				rowsFor(p.chooseFaults(faults), resumeTime),
			}, {
				title + ": runs in which it did",
				"A run is given up after 100 s, or after 4 minutes of a silent watch.",
				rowsFor(p.chooseFaults(faults), resumed),
			}}
		},
	}
}

// chooseFaults returns the faults that -faults names, or else those of the plan.
func (p plan) chooseFaults(faults []parity.Fault) []parity.Fault {
	return slices.DeleteFunc(slices.Clone(faults), func(f parity.Fault) bool {
		if p.onlyFaults != nil {
			return !p.onlyFaults.MatchString(f.Name)
		}
		return !p.slowFaults && (f.Slow || f.StopsStock)
	})
}

// parseFaults checks the value of -faults. It returns nil for none.
func parseFaults(pattern string) (*regexp.Regexp, error) {
	if pattern == "" {
		return nil, nil
	}
	only, err := regexp.Compile(pattern)
	if err != nil {
		return nil, fmt.Errorf("-faults: %w", err)
	}
	var names []string
	for _, f := range parity.Faults {
		names = append(names, f.Name)
	}
	if !slices.ContainsFunc(names, only.MatchString) {
		return nil, fmt.Errorf("-faults=%s matches none of:\n  %s", pattern, strings.Join(names, "\n  "))
	}
	return only, nil
}

func (b *bench) setup(c contender) parity.Setup {
	return parity.Setup{ControlPlane: b.cp, Adapter: c == adapter, Jitter: kubernetesTimings.RetryPeriod}
}

// tryFaultsInTurn gives each run the machine to itself.
func (b *bench) tryFaultsInTurn(ctx context.Context, faults []parity.Fault) error {
	var errs []error
	for _, f := range faults {
		for _, c := range slices.Repeat(managers, b.faultRounds) {
			errs = append(errs, b.tryFault(ctx, f, c))
		}
	}
	return errors.Join(errs...)
}

// A run is one fault on one manager.
type run struct {
	fault   parity.Fault
	manager contender
	// share is how much of runsAtOnce it takes up.
	share int64
}

// runsOf returns the runs in the order in which they are to start. The two managers
// take turns, so that both meet the same load.
func (p plan) runsOf(faults []parity.Fault) (runs []run) {
	for _, f := range faults {
		for round, c := range slices.Repeat(managers, p.faultRounds) {
			hopeless := f.StopsStock && c == stockManager
			if round >= len(managers) && (f.Slow || f.Heavy || hopeless) {
				continue // these take so long that one run has to do
			}
			switch {
			case f.Heavy:
				runs = append(runs, run{f, c, runsAtOnce / 2})
			case f.Slow || hopeless:
				runs = append(runs, run{f, c, 0}) // it is idle nearly all the time
			default:
				runs = append(runs, run{f, c, 1})
			}
		}
	}
	// The idle runs take longest, so they start first. The heavy ones would disturb the
	// others, so they start last.
	slices.SortStableFunc(runs, func(a, b run) int { return cmp.Compare(a.share, b.share) })
	return runs
}

func (b *bench) tryFaultsTogether(ctx context.Context, faults []parity.Fault) error {
	runs, machine := b.runsOf(faults), semaphore.NewWeighted(runsAtOnce)
	errs := make([]error, len(runs))
	var running sync.WaitGroup
	for n, r := range runs {
		if sleep(ctx, runSpacing) != nil || machine.Acquire(ctx, r.share) != nil {
			break
		}
		running.Go(func() {
			defer machine.Release(r.share)
			errs[n] = b.tryFault(ctx, r.fault, r.manager)
		})
	}
	running.Wait()
	return errors.Join(errs...)
}

// tryFault makes one run. That the stock manager does not resume is a result, but the
// adapter's failure is also an error.
func (b *bench) tryFault(ctx context.Context, f parity.Fault, c contender) error {
	if ctx.Err() != nil {
		return nil
	}
	var took time.Duration
	err := harness.Run(ctx, func(t harness.T) { took = f.Try(t, b.setup(c)) })
	if ctx.Err() != nil {
		return nil // an interrupted run is no result
	}
	b.add(resumed(f), c, oneIf(took > 0))
	if took > 0 {
		b.record(resumeTime(f), c, took.Seconds())
	}
	if err == nil {
		return nil
	}
	b.progress(fmt.Sprintf("%s: %s: %v", f.Name, c.name, err))
	if c == stockManager && f.StopsStock {
		return nil
	}
	return fmt.Errorf("%s, %s: %w", c.name, f.Name, err)
}
