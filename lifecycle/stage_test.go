package lifecycle_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// BenchmarkReap times Stop to the return of Run, with the log discarded.
func BenchmarkReap(b *testing.B) {
	ctx := klog.NewContext(b.Context(), klog.Logger{})
	for _, n := range []int{100, 1000, 10000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			var reaping time.Duration
			for b.Loop() {
				r := lifecycle.New(lifecycle.Options{})
				var started sync.WaitGroup
				started.Add(n)
				for i := range n {
					r.Lead(fmt.Sprint("loop-", i), func(ctx context.Context) error {
						started.Done()
						return idle(ctx)
					})
				}
				result := make(chan error)
				go func() { result <- r.Run(ctx) }()
				started.Wait()

				began := time.Now()
				r.Stop("measuring")
				if err := <-result; err != nil {
					b.Fatal(err)
				}
				reaping += time.Since(began)
			}
			b.ReportMetric(float64(reaping)/float64(b.N), "ns/op")
			b.ReportMetric(float64(reaping)/float64(b.N*n), "ns/goroutine")
		})
	}
}
