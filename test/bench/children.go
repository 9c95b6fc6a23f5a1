package main

import (
	"context"
	"io"
	"runtime"
	"strconv"
	"time"

	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"

	"github.com/stepdown/stepdown/lifecycle"
)

var childCounts = []int{1_000, 10_000, 100_000}

func heapGrowth(n int) measure {
	return measure{"Heap growth", "after " + number(float64(n)) + " goroutines", count}
}

var childrenSection = section{
	name:  "children",
	timed: (*bench).shortLivedChildren,
	tables: func(plan) []table {
		return []table{{
			"Memory over short-lived goroutines",
			"A write loop starts them one after another, each with a timeout context and a child of its own. This is the growth of the live heap since the first, in bytes.",
			rowsFor(childCounts, heapGrowth),
		}}
	},
}

func (b *bench) shortLivedChildren(ctx context.Context) error {
	runner := lifecycle.New(lifecycle.Options{})
	runner.Lead("parent", func(ctx context.Context) error {
		before, started := liveHeap(), 0
		for _, n := range childCounts {
			for ; started < n && ctx.Err() == nil; started++ {
				<-lifecycle.Go(ctx, "child-"+strconv.Itoa(started), lifecycle.Task(func(ctx context.Context) error {
					ctx, cancel := context.WithTimeout(ctx, time.Minute)
					defer cancel()
					<-lifecycle.Go(ctx, "grandchild", lifecycle.Task(func(context.Context) error { return nil }))
					return nil
				}))
			}
			b.record(heapGrowth(n), stepdown, liveHeap()-before)
		}
		runner.Stop("all have run")
		return nil
	})
	return runner.Run(klog.NewContext(ctx, textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(io.Discard)))))
}

func liveHeap() float64 {
	// The second collection frees what pools were holding at the first.
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}
