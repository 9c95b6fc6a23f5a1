package main

import (
	"context"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/replica"
)

// changeBatch is how many sources exist at a time.
const changeBatch = 200

var changeCounts = []int{1_000, 4_000}

func standbyGrowth(n int) measure {
	return measure{"A standby's heap growth", "after " + number(float64(n)) + " objects have come and gone", count}
}

var changesSection = section{
	name:  "changes",
	timed: (*bench).shortLivedObjects,
	tables: func(plan) []table {
		return []table{{
			"A standby's memory over short-lived objects",
			"Sources with new names are created and deleted, 200 at a time. This is the growth of a standby's live heap since the first 200, in bytes.",
			rowsFor(changeCounts, standbyGrowth),
		}}
	},
}

func (b *bench) shortLivedObjects(ctx context.Context) error {
	withProfiles := func(contender) []string { return []string{"--metrics-pprof"} }
	return b.withFleets(ctx, []contender{adapter}, kubernetesTimings, 1, withProfiles, func(ctx context.Context, fleets []*fleet) error {
		f := fleets[0]
		before, err := f.comeAndGo(ctx, 0)
		seen := 0
		for _, n := range changeCounts {
			after := before
			for err == nil && seen < n {
				seen += changeBatch
				after, err = f.comeAndGo(ctx, seen)
			}
			if err != nil {
				return err
			}
			b.record(standbyGrowth(n), f.contender, after-before)
		}
		return nil
	})
}

// comeAndGo creates and deletes one batch of sources, and then returns the standby's
// live heap.
func (f *fleet) comeAndGo(ctx context.Context, first int) (heap float64, err error) {
	for n := range changeBatch {
		if _, err := f.Edit(ctx, fmt.Sprint("brief-", first+n)); err != nil {
			return 0, err
		}
	}
	for n := range changeBatch {
		if err := f.Outsider.CoreV1().ConfigMaps(f.Namespace).Delete(ctx, fmt.Sprint("brief-", first+n), metav1.DeleteOptions{}); err != nil {
			return 0, err
		}
	}
	// A heap profile in text form collects garbage first, and ends with the memory statistics.
	_, profile, err := f.standbys[0].Get(ctx, replica.Metrics, "/debug/pprof/heap?gc=1&debug=1")
	if err != nil {
		return 0, err
	}
	_, stats, _ := strings.Cut(profile, "# HeapAlloc = ")
	_, err = fmt.Sscan(stats, &heap)
	return heap, err
}
