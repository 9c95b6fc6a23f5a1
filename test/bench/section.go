package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/test/harness"
)

// A section is one subject of the report.
type section struct {
	name string
	// The waits of all sections run together, first. They are measurements of
	// seconds, or counts, which a busy machine hardly changes.
	waits step
	// Then each timed step has the machine to itself.
	timed step
	// ownServer gives the timed step a control plane of its own. It is for a step that
	// leaves so many objects behind that they would slow down the later ones.
	ownServer bool
	tables    func(plan) []table
}

// A timing is how long the two steps of a section took.
type timing struct{ waits, timed time.Duration }

func (t timing) String() string {
	shared, alone := t.waits.Round(time.Second).String()+" beside other sections", t.timed.Round(time.Second).String()
	switch {
	case t.waits == 0:
		return alone
	case t.timed == 0:
		return shared
	}
	return shared + ", and then " + alone
}

type step func(*bench, context.Context) error

// The parity faults come last because they take longest, and hold up nothing there.
var sections = []section{
	handoverSection, cutOffSection, routeSection, openShiftSection, takeoverSection, kubeletSection, restartSection, rejoinSection,
	faultSection, idleSection, outageSection, cutSection, backlogSection, growthSection, informerSection, kindSection,
	guardSection, reapingSection, childrenSection, changesSection, replicaSection, groupSection, paritySection,
}

func sectionNames() string {
	var names []string
	for _, s := range sections {
		names = append(names, s.name)
	}
	return strings.Join(names, ", ")
}

// choose returns the listed sections in their own order, or all for an empty list.
func choose(list string) ([]section, error) {
	if list == "" {
		return sections, nil
	}
	names := strings.Split(strings.ReplaceAll(list, " ", ""), ",")
	for _, name := range names {
		if !slices.ContainsFunc(sections, func(s section) bool { return s.name == name }) {
			return nil, fmt.Errorf("there is no section %q: choose among %s", name, sectionNames())
		}
	}
	return slices.DeleteFunc(slices.Clone(sections), func(s section) bool { return !slices.Contains(names, s.name) }), nil
}

// measure calls ended for each section as soon as it has all its results, or has been
// interrupted. It goes on after a failure, so that one does not cost the whole run.
func (b *bench) measure(ctx context.Context, chosen []section, ended func(section, timing) error) error {
	run := func(name string, do step, took *time.Duration) error {
		if do == nil || ctx.Err() != nil {
			return nil
		}
		b.progress("Section " + name)
		began := time.Now()
		err := do(b, ctx)
		*took = time.Since(began)
		if err != nil && ctx.Err() == nil {
			b.progress(fmt.Sprintf("Section %s has failed: %v", name, err))
			return fmt.Errorf("%s: %w", name, err)
		}
		return nil
	}
	took := map[string]*timing{}
	for _, s := range chosen {
		took[s.name] = &timing{}
	}
	end := func(s section) error {
		if *took[s.name] == (timing{}) {
			return nil // it never began
		}
		return ended(s, *took[s.name])
	}

	errs := []error{together(chosen, func(s section) error {
		err := run(s.name, s.waits, &took[s.name].waits)
		if s.timed == nil {
			err = errors.Join(err, end(s))
		}
		return err
	})}
	for _, s := range chosen {
		if s.timed == nil {
			continue
		}
		if s.ownServer {
			s.timed = onOwnServer(s.timed)
		}
		errs = append(errs, run(s.name, s.timed, &took[s.name].timed), end(s))
	}
	return errors.Join(errs...)
}

// onOwnServer is only for a timed step, since no other step may be using b.cp.
func onOwnServer(do step) step {
	return func(b *bench, ctx context.Context) error {
		own, err := harness.StartControlPlane(ctx, controlplane.Options{})
		if err != nil {
			return err
		}
		shared := b.cp
		b.cp = own
		defer func() { b.cp = shared }()
		return errors.Join(do(b, ctx), own.Stop())
	}
}

// together calls do for all the items at once.
func together[T any](items []T, do func(T) error) error {
	errs := make([]error, len(items))
	var group sync.WaitGroup
	for i, item := range items {
		group.Go(func() { errs[i] = do(item) })
	}
	group.Wait()
	return errors.Join(errs...)
}
