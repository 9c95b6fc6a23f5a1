package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
)

// A section is one subject of the report.
type section struct {
	name string
	// The waits of all sections run together, first. They are measurements of
	// seconds, or counts, which a busy machine hardly changes.
	waits step
	// Then each timed step has the machine to itself.
	timed  step
	tables func(plan) []table
}

type step func(*bench, context.Context) error

// Growth is last because its objects stay on the server.
var sections = []section{
	handoverSection, openShiftSection, takeoverSection, kubeletSection, restartSection, rejoinSection,
	faultSection, idleSection, guardSection, reapingSection, childrenSection, changesSection, replicaSection,
	outageSection, informerSection, paritySection, growthSection,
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

// measure goes on after a failure, so that one does not cost the whole run.
func (b *bench) measure(ctx context.Context, chosen []section) error {
	run := func(name string, do step) error {
		if do == nil || ctx.Err() != nil {
			return nil
		}
		b.progress("Section " + name)
		err := do(b, ctx)
		if err != nil && ctx.Err() == nil {
			b.progress("Section " + name + " has failed")
			return fmt.Errorf("%s: %w", name, err)
		}
		return nil
	}
	errs := []error{together(chosen, func(s section) error { return run(s.name, s.waits) })}
	for _, s := range chosen {
		errs = append(errs, run(s.name, s.timed))
	}
	return errors.Join(errs...)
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
