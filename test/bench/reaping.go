package main

import (
	"context"
	"io"
	"strconv"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"

	"github.com/stepdown/stepdown/lifecycle"
)

var goroutineCounts = []int{100, 1_000, 10_000}

func reaping(n int) measure { return measure{"Reaping", number(float64(n)) + " goroutines", seconds} }

var reapingSection = section{
	name: "reaping",
	timed: func(b *bench, ctx context.Context) error {
		for range b.reapings {
			for _, n := range goroutineCounts {
				took, err := reap(ctx, n)
				if err != nil {
					return err
				}
				b.add(reaping(n), stepdown, took.Seconds())
			}
		}
		return nil
	},
	tables: func(plan) []table {
		return []table{{
			"Reaping named goroutines",
			"From Stop to the return of Run, with idle write loops and no election. Each one's log line is formatted and thrown away.",
			rowsFor(goroutineCounts, reaping),
		}}
	},
}

func reap(ctx context.Context, n int) (time.Duration, error) {
	var (
		runner  = lifecycle.New(lifecycle.Options{})
		running atomic.Int64
		stopped time.Time
	)
	for i := range n {
		runner.Lead("loop-"+strconv.Itoa(i), func(ctx context.Context) error {
			if running.Add(1) == int64(n) {
				stopped = time.Now()
				runner.Stop("all are running")
			}
			<-ctx.Done()
			return nil
		})
	}
	if err := runner.Run(klog.NewContext(ctx, textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(io.Discard))))); err != nil {
		return 0, err
	}
	return time.Since(stopped), ctx.Err()
}
