// Package sideeffects finds changes to process-wide state. Its tests use it to
// check what importing stepdown's packages changes, and what making an operator does not.
package sideeffects

import (
	"flag"
	"log"
	"net/http"
	"os"
	"os/signal"
	"regexp"
	"runtime/pprof"
	"slices"
	"strings"
	"syscall"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/tools/metrics"
	"k8s.io/klog/v2"
	"k8s.io/utils/dump"
)

// List describes, in sorted order, how the process differs from one that has
// just started. Call it from TestMain, before the tests start their goroutines.
func List() []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(flags(), collectors(), routes(), goroutines(), ignoredSignals(), logging()))))
}

// Hooks are what client-go calls for each request. It reads them without a lock, so a
// change races with every client that is at work.
type Hooks struct {
	Result               metrics.ResultMetric
	Retry                metrics.RetryMetric
	Latency, RateLimiter metrics.LatencyMetric
}

// CurrentHooks returns client-go's hooks.
func CurrentHooks() Hooks {
	return Hooks{metrics.RequestResult, metrics.RequestRetry, metrics.RequestLatency, metrics.RateLimiterLatency}
}

func flags() (found []string) {
	flag.VisitAll(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") {
			found = append(found, "flag "+f.Name)
		}
	})
	return found
}

// collectors leaves out those that the Prometheus client registers itself.
// It reads descriptions, because a vector with no series is never gathered.
func collectors() (found []string) {
	descs := make(chan *prometheus.Desc)
	go func() {
		defer close(descs)
		prometheus.DefaultRegisterer.(*prometheus.Registry).Describe(descs)
	}()
	for desc := range descs {
		if name := strings.Split(desc.String(), `"`)[1]; !strings.HasPrefix(name, "go_") && !strings.HasPrefix(name, "process_") {
			found = append(found, "metric "+name)
		}
	}
	return found
}

// routes reads the patterns from a dump, because a ServeMux cannot list them. It
// leaves out /debug/vars, which the Prometheus client adds by importing expvar.
func routes() (found []string) {
	for _, match := range regexp.MustCompile(`\bstr:\(string\)(.*?) method:`).FindAllStringSubmatch(dump.ForHash(http.DefaultServeMux), -1) {
		if match[1] != "GET /debug/vars" {
			found = append(found, "route "+match[1])
		}
	}
	return found
}

// goroutines names the function that started each goroutine. That also finds
// signal handlers, because the first signal.Notify starts a goroutine.
func goroutines() (found []string) {
	var stacks strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&stacks, 2) // a Builder cannot fail
	for _, match := range regexp.MustCompile(`created by (\S+)`).FindAllStringSubmatch(stacks.String(), -1) {
		if !strings.HasPrefix(match[1], "runtime.") && !strings.HasSuffix(match[1], "sideeffects.collectors") {
			found = append(found, "goroutine from "+match[1])
		}
	}
	return found
}

// ignoredSignals leaves out INT and HUP, which a shell or nohup may have ignored
// for the whole process tree.
func ignoredSignals() (found []string) {
	for _, s := range []os.Signal{syscall.SIGTERM, syscall.SIGPIPE} {
		if signal.Ignored(s) {
			found = append(found, "ignored signal "+s.String())
		}
	}
	return found
}

// logging logs a line to see where it goes, because klog's settings are private.
func logging() (found []string) {
	if klog.V(1).Enabled() {
		found = append(found, "klog verbosity")
	}
	if log.Writer() != os.Stderr {
		found = append(found, "log output")
	}
	defer klog.CaptureState().Restore()
	var line strings.Builder
	klog.LogToStderr(false)
	klog.SetOutput(&line)
	klog.Info("probe")
	if !strings.Contains(line.String(), "] probe") {
		found = append(found, "klog output")
	}
	return found
}
