package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/stepdown/stepdown/test/harness"
	"github.com/stepdown/stepdown/test/parity"
)

// managers are the two sides of the parity suite.
var managers = []contender{adapter, stockManager}

func resumeTime(f parity.Fault) measure { return measure{"Work resumes", f.Name, seconds} }
func resumed(f parity.Fault) measure    { return measure{"Work resumes at all", f.Name, yesOrNo} }

var (
	paritySection = faultSectionOf("parity", "Time until work resumes", slices.DeleteFunc(slices.Clone(parity.Faults), func(f parity.Fault) bool {
		return slices.ContainsFunc(parity.ThrottledHandovers, func(other parity.Fault) bool { return other.Name == f.Name })
	}))
	informerSection = faultSectionOf("informers", "Handover with many informers on a throttling server", parity.ThrottledHandovers)
)

func faultSectionOf(name, title string, faults []parity.Fault) section {
	return section{
		name:  name,
		timed: func(b *bench, ctx context.Context) error { return b.tryFaults(ctx, b.chooseFaults(faults)) },
		tables: func(p plan) []table {
			return []table{{
				title,
				"One controller-runtime program on each manager. From the fault, or from the end of an outage or a restore, to the answer to the next mirror write.",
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

// tryFaults runs one fault on one manager at a time. That the stock manager does
// not resume is a result, but the adapter's failure is also an error.
func (b *bench) tryFaults(ctx context.Context, faults []parity.Fault) error {
	var errs []error
	for _, f := range faults {
		for _, c := range slices.Repeat(managers, b.faultRounds) {
			var took time.Duration
			err := harness.Run(ctx, func(t harness.T) { took = f.Try(t, b.setup(c)) })
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			b.add(resumed(f), c, oneIf(took > 0))
			if took > 0 {
				b.record(resumeTime(f), c, took.Seconds())
			}
			if err != nil {
				b.progress(fmt.Sprintf("%s: %s: %v", f.Name, c.name, err))
				if c == adapter || !f.StopsStock {
					errs = append(errs, fmt.Errorf("%s, %s: %w", c.name, f.Name, err))
				}
			}
		}
	}
	return errors.Join(errs...)
}
