package main

import (
	"context"
	"fmt"
	"slices"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	"github.com/stepdown/stepdown/test/harness"
	"github.com/stepdown/stepdown/test/parity"
)

const handoverKinds = 200

// A cpuLimit is what the successor of a handover may use.
type cpuLimit string

const (
	noCPULimit  cpuLimit = "no CPU limit"
	tenthOfACPU cpuLimit = "a tenth of a CPU"
)

var cpuLimits = []cpuLimit{noCPULimit, tenthOfACPU}

func (l cpuLimit) handover() measure { return measure{"Handover with many kinds", string(l), seconds} }
func (l cpuLimit) warnings() measure { return measure{"Warnings with many kinds", string(l), count} }

var kindSection = section{
	name:      "kinds",
	timed:     (*bench).handOverKinds,
	ownServer: true,
	tables: func(plan) []table {
		return []table{{
			fmt.Sprintf("Handover with %d kinds", handoverKinds),
			"From TERM until the successor's controller for each kind has reconciled its one object. The stock manager releases on cancel, and lists after its win. " +
				"For a tenth of a CPU, the successor has one thread for Go code, and is stopped for 90 ms in every 100.",
			rowsFor(cpuLimits, cpuLimit.handover),
		}, {
			"Warnings in that time", "By the successor's log.", rowsFor(cpuLimits, cpuLimit.warnings),
		}}
	},
}

func (b *bench) handOverKinds(ctx context.Context) error {
	// The server holds a create for two seconds if its kind is new, so all are defined first.
	var kinds []*apiextensionsv1.CustomResourceDefinition
	for n := range handoverKinds {
		crd, err := b.defineKind(ctx, n)
		if err != nil {
			return err
		}
		kinds = append(kinds, crd)
	}
	for _, crd := range kinds {
		if err := b.ensureObject(ctx, crd); err != nil {
			return err
		}
	}
	for _, limit := range cpuLimits {
		for _, c := range slices.Repeat(managers, b.faultRounds) {
			err := harness.Run(ctx, func(t harness.T) {
				took, warnings := parity.HandOverKinds(t, b.setup(c), handoverKinds, limit == tenthOfACPU)
				b.record(limit.handover(), c, took.Seconds())
				b.record(limit.warnings(), c, float64(warnings))
			})
			if err != nil {
				return fmt.Errorf("%s with %s: %w", c.name, limit, err)
			}
		}
	}
	return nil
}
